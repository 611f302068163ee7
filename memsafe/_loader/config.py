"""Builds the core's `PoolConfig` from a loader's arguments and the machine's limits."""

import os
import sys
from dataclasses import replace
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from memsafe._base.errors import MemoryLimitError
from memsafe._base.sizes import BUDGET_VARIABLE, parse_size_bytes
from memsafe._base.text import format_bytes
from memsafe._checkpoint.checkpoint import length_of
from memsafe._core.estimate import NOTHING, expected_worker
from memsafe._core.model import PoolConfig, Request
from memsafe._core.tuner import MAX_WORKERS
from memsafe._executors.local.launcher import start_method
from memsafe._executors.ray import cluster
from memsafe._inspection.dataset_contents import holds_live_source
from memsafe._lanes.spec import is_auto
from memsafe._loader.options import Options
from memsafe._sampling.schedule import MAX_WINDOW_BATCHES
from memsafe._system import cpus_per_rank, local_ranks, memory_limits, snapshot, torch_has_gpu_support
from memsafe._system.current import host
from memsafe._system.processes import rough_own_usage
from memsafe._torch import torch_private

_DESCRIPTORS_PER_BUFFER_ALLOWED = 8  # A shared buffer takes two, so the program keeps three quarters of its limit.
_AUTO_WINDOW_INDICES, _MIN_AUTO_WINDOW, _MAX_AUTO_WINDOW = 1 << 20, 16, 256
_INDEX_BYTES = 40


def read_config(loader: DataLoader[Any], options: Options, loader_id: int, *, starting: bool) -> PoolConfig:
    """Return the loader's configuration. Only if `starting` may this inspect the dataset or start an accelerator."""
    ram_bytes = min(limit.total_bytes for limit in memory_limits() if limit.name in ("ram", "cgroup", "job"))
    is_stream, auto, parent = isinstance(loader.dataset, IterableDataset), is_auto(loader), rough_own_usage()
    forks, pins = start_method(loader.multiprocessing_context) == "fork", bool(loader.pin_memory)
    may_share = not (options.exact or is_stream)
    stall_seconds = _stall_seconds() if starting and loader.num_workers else 0.0
    config = PoolConfig(
        request=Request(
            num_workers=1 if auto else int(loader.num_workers),
            prefetch_factor=loader.prefetch_factor,
            pin_memory=pins,
            persistent_workers=bool(loader.persistent_workers),
            may_restart=may_share,
            may_share=may_share,
        ),
        lanes=max(MAX_WORKERS, loader.num_workers) if auto else int(loader.num_workers),
        loader_id=loader_id,
        budget_bytes=budget_bytes(options, ram_bytes),
        by_position=auto,
        in_order=getattr(loader, "in_order", True),
        may_replace=not options.exact,
        reads_rows_once=bool(is_stream and stall_seconds and holds_live_source(loader.dataset)),
        has_worker_init=loader.worker_init_fn is not None,
        replaces_samples=options.on_error == "replace",
        reads_ahead=options.reads_ahead,
        prepares=device_of(loader) is not None,
        timeout_seconds=loader.timeout,
        sample_timeout_seconds=options.sample_timeout,
        stall_seconds=loader.timeout / 2 if loader.timeout else stall_seconds,
        forks=forks,
        cpus=cpus_per_rank(),
        ranks=local_ranks(),
        accelerator=pins and (_can_pin() if starting else _can_likely_pin()),
        ram_bytes=ram_bytes,
        swap_free_bytes=0 if may_share else (host.swap().free_bytes or 0) + host.swap_growth_bytes(),
        max_batches=max(1, (host.open_files_limit() or sys.maxsize) // _DESCRIPTORS_PER_BUFFER_ALLOWED),
        parent=parent,
        new_worker=expected_worker(forks, torch_has_gpu_support(), parent),
    )
    return _on_ray(config, options.ray_actor_options or {}, starting) if options.executor == "ray" else config


def _on_ray(config: PoolConfig, actor_options: cluster.ActorOptions, starting: bool) -> PoolConfig:
    """Return the configuration for workers that have their own CPUs and take none of this machine's memory."""
    cpus = lanes = config.lanes
    if starting:
        cluster.require_connection()
    if starting and config.by_position:
        lanes = max(1, cluster.capacity(actor_options, lanes))
        cpus = max(1, cluster.free_capacity(actor_options, lanes))
    return replace(config, lanes=lanes, cpus=cpus, forks=False, parent=NOTHING, new_worker=NOTHING)


def device_of(loader: DataLoader[Any]) -> torch.device | None:
    """Return the `device` option. The attribute of that name is not used, since a subclass may have its own."""
    device: torch.device | None = vars(loader).get("_target_device")
    return device


def budget_bytes(options: Options, ram_bytes: int) -> int | None:
    if options.memory_budget is not None:
        return parse_size_bytes(options.memory_budget, ram_bytes, "memory_budget")
    text = os.environ.get(BUDGET_VARIABLE, "").strip()
    return parse_size_bytes(text, ram_bytes, BUDGET_VARIABLE) if text else None


def window_batches(loader: DataLoader[Any], config: PoolConfig) -> int:
    """Return how many batches of indices are drawn ahead of the loop.

    This must not depend on the machine: a sampler may share the loop's generator, so when it draws affects the results.
    """
    if not loader.prefetch_factor or loader.prefetch_factor < 0:
        raise AssertionError(f"prefetch_factor must be at least 1 with workers, not {loader.prefetch_factor}")
    batch_size = getattr(loader.batch_sampler, "batch_size", None)
    batch_size = batch_size if isinstance(batch_size, int) and batch_size > 0 else 1
    if is_auto(loader):
        return max(_MIN_AUTO_WINDOW, min(_MAX_AUTO_WINDOW, _AUTO_WINDOW_INDICES // batch_size))
    window: int = loader.prefetch_factor * loader.num_workers
    most_bytes = (config.budget_bytes or sys.maxsize) / 2
    if window > MAX_WINDOW_BATCHES or (window > _MAX_AUTO_WINDOW and window * batch_size * _INDEX_BYTES > most_bytes):
        drawn = min(window, length_of(torch_private.index_sampler(loader)) or window)
        what = f"prefetch_factor={loader.prefetch_factor} with num_workers={loader.num_workers} draws the indices of"
        if drawn > MAX_WINDOW_BATCHES:
            raise ValueError(f"{what} {drawn:,} batches ahead, and the most is {MAX_WINDOW_BATCHES:,}. Lower it")
        if config.budget_bytes and (size_bytes := drawn * batch_size * _INDEX_BYTES) > config.budget_bytes / 2:
            raise MemoryLimitError(
                f"{what} {drawn:,} batches ahead, which take {format_bytes(size_bytes)}, but memory_budget is "
                f"{format_bytes(config.budget_bytes)}. Lower prefetch_factor or raise memory_budget."
            )
    return window


def _stall_seconds() -> float:
    text = os.environ.get("MEMSAFE_STALL_SECONDS") or "60"
    try:
        seconds = float(text)
    except ValueError:
        seconds = 0.0
    if not seconds > 0:
        raise ValueError(f"MEMSAFE_STALL_SECONDS must be a positive number of seconds, not {text!r}")
    return seconds


def _can_likely_pin() -> bool:
    """Guess `_can_pin` from how torch was built, since asking for its accelerator would initialise the driver."""
    if torch_has_gpu_support():
        return snapshot().cuda_available is not False
    return bool(getattr(torch.version, "xpu", None))


def _can_pin() -> bool:
    if not hasattr(torch, "accelerator"):
        return torch.cuda.is_available()
    return torch.accelerator.is_available() and not torch.backends.mps.is_available()
