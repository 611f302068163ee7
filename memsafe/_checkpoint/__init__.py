"""Defines the stored form of a loader's position, migrates older forms, and resumes from them."""
