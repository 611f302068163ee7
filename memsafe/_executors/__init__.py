"""Executors start workers, send them requests and report what comes back. `base.py` has the interface."""
