"""The options, the iterators, and the choice between the caller's process and workers."""
