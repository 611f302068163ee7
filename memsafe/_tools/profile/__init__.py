"""Says why a loader is slow, and which one change would help most."""

from memsafe._tools.profile.entry import profile
from memsafe._tools.profile.result import LoaderProfile

__all__ = ["LoaderProfile", "profile"]
