"""Runs the core against the real machine. The parent's only clock, lock and threads are here."""
