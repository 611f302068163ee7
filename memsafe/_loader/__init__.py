"""Holds the loader's options and iterators, and chooses between making batches in the caller and in workers."""
