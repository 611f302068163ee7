"""The engine's door: a plan and an iterator for any `DataLoader`, whether or not it is of our own class."""

import functools
import os
import warnings
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader

from memsafe._base import notices
from memsafe._base.sizes import BUDGET_VARIABLE, parse_size_bytes
from memsafe._base.text import GIB, count
from memsafe._core.model import Plan
from memsafe._loader.iterators import DirectIterator, LoaderState, PooledIterator
from memsafe._parity import torch_private
from memsafe._parity.gather import Gather, without_workers
from memsafe._runtime import failures
from memsafe._runtime.terms import Terms
from memsafe._worker.main_guard import MissingGuardError

# Workers that wait on storage can be many times the CPUs. Past both of these, the number is probably a mistake.
_EXCESSIVE_WORKERS, _EXCESSIVE_WORKERS_PER_CPU = 32, 16
_check_worker_number = DataLoader.check_worker_number_rationality  # Taken now, since `install` replaces it.


class Options(NamedTuple):
    """The arguments that stock does not have."""

    memory_budget: int | str | None = None
    exact: bool = False

    def checked(self) -> "Options":
        if not isinstance(self.exact, bool):
            raise TypeError(f"exact must be True or False, not {self.exact!r}")
        if self.memory_budget is not None:
            parse_size_bytes(self.memory_budget, GIB, "memory_budget")
        return self

    def over(self, fallback: "Options") -> "Options":
        budget = fallback.memory_budget if self.memory_budget is None else self.memory_budget
        return Options(budget, self.exact or fallback.exact)


def is_available() -> bool:
    """False, with one warning, on a torch that the engine cannot work with."""
    if torch_private.what_moved():
        _warn_of_fallback()
        return False
    return True


def make_first_plan(loader: DataLoader[Any], memory: LoaderState, options: Options) -> None:
    reporter = memory.reporter
    if not is_available():
        asked = int(loader.num_workers), loader.prefetch_factor, bool(loader.pin_memory), loader.persistent_workers
        reporter.start(Plan(*asked, ("stock's iterator is in use: this torch is not supported",)), loader.num_workers)
        return
    terms = _read_terms(loader, options, starting=False)
    if loader.num_workers and Gather.serving(loader):
        terms = without_workers(terms)
    decision = terms.first_decision(memory.estimate)
    reporter.start(decision.plan, decision.processes)
    if loader.num_workers > max(_EXCESSIVE_WORKERS, _EXCESSIVE_WORKERS_PER_CPU * terms.cpus):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            _check_worker_number(loader)
        what = f"running {count(decision.plan.num_workers, 'worker')} at once, not {loader.num_workers}."
        reporter.warn_of_lower_plan(" ".join([what, *(f'torch adds: "{each.message}"' for each in caught)]))
    elif decision.warning and decision.plan.num_workers < min(terms.request.num_workers, terms.cpus):
        reporter.warn_of_lower_plan(decision.warning)
    reporter.flush_warnings()


def make_iterator(loader: DataLoader[Any], memory: LoaderState, options: Options) -> Any:
    if not is_available():
        return torch_private.stock_iterator(loader)
    terms = _read_terms(loader, options, starting=True)
    try:
        return (PooledIterator if loader.num_workers else DirectIterator)(loader, memory, terms)
    except MissingGuardError as error:
        raise error.with_traceback(None) from None
    except Exception as error:
        failures.attach_explanation(error)
        raise


def _read_terms(loader: DataLoader[Any], options: Options, *, starting: bool) -> Terms:
    budget: tuple[str, object] | None = None
    if options.memory_budget is not None:
        budget = "memory_budget", options.memory_budget
    elif text := os.environ.get(BUDGET_VARIABLE, "").strip():
        budget = BUDGET_VARIABLE, text
    return Terms.read(loader, budget, options.exact, starting=starting)


@functools.cache
def _warn_of_fallback() -> None:
    notices.warn(
        f"using stock's iterator, since memsafe does not know torch {torch.__version__}'s private names "
        f"({torch_private.what_moved()}). The batches are stock's, but memory is not protected and `state_dict` holds "
        "no position. Upgrade memsafe, or use a torch that it supports."
    )
