"""Runs lanes in Ray actors. Only `cluster` may be imported before `cluster.require_connection` has passed."""
