"""A `Plan` that memsafe 0.2 pickled names this module. `_engine` stands in for what was in it."""

import memsafe._engine  # noqa: F401
