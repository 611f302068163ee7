"""A folder of its own, since all that it holds becomes importable in a program that `memsafe run` starts."""
