"""What passes between a pool and its workers: messages, packed batches, slabs and the pickled dataset."""
