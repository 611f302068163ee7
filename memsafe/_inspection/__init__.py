"""Looks inside datasets, samples and batches without calling any of the user's code."""
