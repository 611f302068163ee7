"""Describes a stock loader that the engine runs under `install()`."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch.utils.data import IterableDataset

from memsafe._loader.options import Options
from memsafe._loader.state import LoaderState
from memsafe._loader.view import with_options

STARTS_AGAIN = "The epoch starts again, so the samples that it had delivered are repeated, and none is lost."


class Served(NamedTuple):
    """What the engine needs to run a stock loader: the loader or a view of it, its options and its state."""

    shown: Any
    options: Options
    state: LoaderState

    def for_resume(self) -> "Served":
        """Return this with `exact=False` as the default, since the framework alone would complete the resume.

        A stream keeps `None`, which starts its epoch again where `False` would lose rows.
        """
        if self.options.exact is not None or isinstance(self.shown.dataset, IterableDataset):
            return self
        options = self.options._replace(exact=False)
        return Served(with_options(self.shown, options), options, self.state)


Serve = Callable[[Any], Served]


def cause_of(refusal: Exception) -> str:
    """Return a refusal's first sentence. The advice after it is for a loop that loads the state itself."""
    return str(refusal).partition(". ")[0].removesuffix(".")
