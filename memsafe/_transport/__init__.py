"""Carries messages, packed batches, shared buffers and the pickled dataset between a pool and its workers."""
