"""What `recommend`, `profile`, `tensor_budget` and `find_batch_size` have in common."""
