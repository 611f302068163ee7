"""Decides which indices are drawn, when, and for which lane."""
