"""The executor whose workers are processes on this machine."""
