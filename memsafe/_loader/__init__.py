"""The public class, its iterators and its checkpoints."""

from memsafe._loader.loader import DataLoader, SafeDataLoader

__all__ = ["DataLoader", "SafeDataLoader"]
