"""Where batches are made: in worker processes, or in the caller's own."""
