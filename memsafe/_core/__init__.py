"""Decides what a pool of workers does. This package uses no torch, no clock, no thread and no I/O.

A lane is one worker as the user asked for it: an id, a seed and a state. A task is one batch that has been drawn. The
plan is the settings in effect, which may be lower than those asked for. A buffer is a block of shared memory that
carries one batch. The template is a copy of the caller's process, from which late workers are forked.
"""
