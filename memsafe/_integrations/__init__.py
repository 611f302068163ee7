"""Everything that is particular to Lightning, Accelerate, the Trainer or another library that builds loaders."""
