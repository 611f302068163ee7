"""Protection for loaders that other libraries build."""

from memsafe._integrations.installing import install, uninstall
from memsafe._integrations.wrapping import wrap

__all__ = ["install", "uninstall", "wrap"]
