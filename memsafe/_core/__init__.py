"""Every decision about a pool of workers. No torch, no clock, no thread and no I/O."""
