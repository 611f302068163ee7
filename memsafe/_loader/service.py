"""Creates the plan and the iterator for a memsafe or stock `DataLoader`."""

import functools
import os
import warnings
from typing import Any

import torch
from torch.utils.data import DataLoader

from memsafe._base import notices
from memsafe._base.text import GIB, count, format_bytes
from memsafe._core.memory import MemoryController
from memsafe._core.model import Plan, PoolConfig
from memsafe._loader import history
from memsafe._loader.auto_history import HistoryTest
from memsafe._loader.config import budget_bytes, device_of, read_config
from memsafe._loader.iterator import explain
from memsafe._loader.options import Options
from memsafe._loader.settings import Settings
from memsafe._loader.state import LoaderState
from memsafe._loader.with_workers import IteratorWithWorkers
from memsafe._loader.without_workers import IteratorWithoutWorkers
from memsafe._runtime.machine import this_machine
from memsafe._runtime.reporter import Reporter
from memsafe._torch import torch_private
from memsafe._worker.main_guard import MissingGuardError

# Workers that wait on storage may far outnumber the CPUs. A number above both of these limits is probably a mistake.
_EXCESSIVE_WORKERS, _EXCESSIVE_WORKERS_PER_CPU = 32, 16
_check_worker_number = DataLoader.check_worker_number_rationality  # Saved now, since `install` replaces it.
_NOTHING_TO_PLAN = Plan(0, None, False, False)


def is_available() -> bool:
    """Return whether the engine works with this version of torch. If it does not, warn once."""
    if torch_private.incompatibility():
        _warn_of_fallback()
        return False
    return True


def make_first_plan(loader: DataLoader[Any], state: LoaderState, options: Options) -> None:
    reporter = state.reporter
    if not is_available():
        asked = int(loader.num_workers), loader.prefetch_factor, bool(loader.pin_memory), loader.persistent_workers
        reporter.start(Plan(*asked, ("stock's iterator is in use: this torch is not supported",)), loader.num_workers)
        return
    options, _ = options.supported_by(loader)
    config = _config(loader, state, options, starting=False)
    if config is None:
        return
    decision = MemoryController(config, state.estimate, this_machine.accounts.read(None)).decision
    reporter.start(decision.plan, decision.processes)
    if loader.num_workers > max(_EXCESSIVE_WORKERS, _EXCESSIVE_WORKERS_PER_CPU * config.cpus):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            _check_worker_number(loader)
        what = f"running {count(decision.plan.num_workers, 'worker')} at once, not {loader.num_workers}."
        reporter.warn_once("lower plan", " ".join([what, *(f'torch adds: "{each.message}"' for each in caught)]))
    elif decision.warning and decision.plan.num_workers < min(config.request.num_workers, config.cpus):
        reporter.warn_once("lower plan", decision.warning)
    reporter.flush_warnings()


def make_iterator(loader: DataLoader[Any], state: LoaderState, options: Options) -> Any:
    if not is_available():
        return torch_private.stock_iterator(loader)
    settings = state.settings
    if not (settings and settings.are_current(loader, options)):  # They may change at any time.
        before, settings = settings, Settings(loader, options)
        state.settings = settings
        if before and not settings.reads_as(before):
            state.tuner, state.history_test = None, HistoryTest()
        for notice in settings.unsupported:
            state.reporter.warn_once(notice, notice)
    loader, options = settings.view(loader), settings.options
    is_in_caller = bool(settings.config and state.tuner and not state.tuner.workers)
    is_in_caller = is_in_caller and not (loader.persistent_workers or _has_stages(loader))
    if not is_in_caller:
        settings.config = _config(loader, state, options, starting=True)
    config = settings.config
    try:
        if config and loader.num_workers:
            iterator = IteratorWithWorkers(loader, state, settings, config, is_config_old=is_in_caller)
            history.record(loader, state, options)
            return iterator
        if config is None:
            state.reporter.adopt(_NOTHING_TO_PLAN, 0)
        return IteratorWithoutWorkers(loader, state, settings, config)
    except MissingGuardError as error:
        raise error.with_traceback(None) from None
    except Exception as error:
        explain(error)
        raise


def refuse_unsupported(loader: DataLoader[Any], options: Options) -> None:
    for reason in options.unsupported(loader).values():
        raise ValueError(f"{reason}.")


def _config(loader: DataLoader[Any], state: LoaderState, options: Options, *, starting: bool) -> PoolConfig | None:
    """Return the loader's configuration, or None if it has no workers, pinning or device and so nothing to plan.

    That saves such a loader from reading the machine's limits in every epoch.
    """
    if not (loader.num_workers or _has_stages(loader)):
        if not (starting and state.latest):
            budget_bytes(options, GIB)  # An invalid budget is still an error.
        return None
    config = read_config(loader, options, id(state), starting=starting)
    _warn_if_budgets_exceed_node(config, state.reporter)
    return config


def _has_stages(loader: DataLoader[Any]) -> bool:
    return bool(loader.pin_memory or device_of(loader))


def _warn_if_budgets_exceed_node(config: PoolConfig, reporter: Reporter) -> None:
    total_bytes = config.ranks * (config.budget_bytes or 0)
    if config.ranks > 1 and total_bytes > config.ram_bytes and os.environ.get("LOCAL_RANK", "0") == "0":
        reporter.warn_once(
            "budgets",
            f"memory_budget is for each loader of each rank, so the {config.ranks} ranks of this node may ask for "
            f"{format_bytes(total_bytes)}, and it has {format_bytes(config.ram_bytes)}. The node's own limits still "
            f"hold. For a cap on the whole node, divide the budget by {config.ranks}.",
        )


@functools.cache
def _warn_of_fallback() -> None:
    notices.warn(
        f"using stock's iterator, since memsafe does not know torch {torch.__version__}'s private names "
        f"({torch_private.incompatibility()}). The batches are stock's, but memory is not protected and "
        "`state_dict` holds no position. Upgrade memsafe, or use a torch that it supports."
    )
