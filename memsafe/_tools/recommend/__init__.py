"""Measures a dataset with torch's own loader, in a child process, and picks its settings."""

from memsafe._tools.recommend.entry import recommend

__all__ = ["recommend"]
