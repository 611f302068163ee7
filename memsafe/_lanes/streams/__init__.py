"""Reads an iterable dataset, records its position, and brings it back to a position."""
