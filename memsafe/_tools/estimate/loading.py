"""The budget for a loader: a sample of the dataset, read in a child, and the planner's arithmetic."""

import multiprocessing
import time
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from memsafe._base.text import count
from memsafe._core.estimate import counted, expected_worker
from memsafe._core.model import Footprint
from memsafe._core.planner import Shape, largest, pinned_bytes
from memsafe._loader import SafeDataLoader
from memsafe._parity.gather import Gather
from memsafe._system import Snapshot, snapshot, torch_has_gpu_support
from memsafe._system.processes import rough_own_usage
from memsafe._tools.estimate.result import Budget, judge
from memsafe._tools.estimate.target import Target
from memsafe._tools.recommend.bench import Bench
from memsafe._tools.recommend.job import Job
from memsafe._tools.recommend.memory import Room
from memsafe._tools.recommend.messages import Profile
from memsafe._tools.recommend.sweep import Sweep

_PATIENCE_SECONDS, _AS_FOR_A_SWEEP_OF_SECONDS = 120.0, 5.0
_COPIED = ("num_workers", "collate_fn", "pin_memory", "worker_init_fn", "multiprocessing_context", "prefetch_factor")


def is_dataset(value: object) -> bool:
    if isinstance(value, torch.Tensor | np.ndarray | Mapping | list | tuple | str | bytes | type):
        return False
    has_items = hasattr(type(value), "__getitem__") and hasattr(type(value), "__len__")
    # A graph from PyG has items too, and is a batch.
    return isinstance(value, Dataset | DataLoader) or (has_items and not hasattr(value, "keys"))


def of_loader(source: Any, settings: dict[str, Any], device: object, capacity: object) -> Budget:
    target = Target.read(device, capacity)
    if target.is_cuda:
        raise ValueError("a loader's memory is the host's, so leave device out. For the GPU, pass a model and a batch.")
    if isinstance(source, DataLoader) and settings:
        raise TypeError(f"a loader has its own settings. To try another {next(iter(settings))}, pass `loader.dataset`.")
    job = _job(source, settings)
    machine = snapshot()
    profile = _profile(job, machine)
    notes = ["these are the settings as written. SafeDataLoader lowers them if they do not fit"]
    workers = int(job.given.get("num_workers", 0))
    if workers and isinstance(source, SafeDataLoader) and Gather.serving(source):
        workers, notes = 0, ["no workers: a TensorDataset's batch is gathered in one step"]
    if workers and not job.forks:
        notes.append("each spawned worker also holds a copy of the dataset object, which is not counted")
    depth = workers * job.given.get("prefetch_factor", 2)
    shape = Shape(workers, max(1, workers), depth, bool(job.given.get("pin_memory")), frugal=not workers)
    commit = not target.stated and machine.binding.counts_commit and not machine.binding.per_process
    footprint = _footprint(job, profile, workers, commit)

    def need_bytes(shape: Shape, size: int = profile.batch_size) -> int:
        batch_bytes, working_bytes = (
            each * size // profile.batch_size for each in (footprint.batch_bytes, footprint.working_bytes)
        )
        return shape.need_bytes(replace(footprint, batch_bytes=batch_bytes, working_bytes=working_bytes))

    def fits(shape: Shape, size: int = profile.batch_size) -> bool:
        return need_bytes(shape, size) <= target.available_bytes

    def with_workers(number: int) -> Shape:
        return replace(shape, processes=number, running=number, depth=depth // workers * number)

    most = largest(target.available_bytes, lambda size: fits(shape, size)) if footprint.batch_bytes else None
    alternatives = {"pin_memory=False": need_bytes(replace(shape, pinned=False))}
    if most:
        alternatives[f"batch_size={most}"] = need_bytes(shape, most)
    if workers:
        fewer = max(1, largest(workers, lambda number: fits(with_workers(number))))
        alternatives[count(fewer, "worker")] = need_bytes(with_workers(fewer))
        alternatives["prefetch_factor=1"] = need_bytes(replace(shape, depth=workers))
    breakdown = {
        "workers": shape.need_bytes(replace(footprint, batch_bytes=0)),
        "prefetched_batches": replace(shape, pinned=False).need_bytes(Footprint(batch_bytes=footprint.batch_bytes)),
        "pinned_copies": pinned_bytes(footprint.batch_bytes) * shape.pinned,
    }
    sizes = {"batch_size": profile.batch_size, "max_batch_size": most}
    return judge(breakdown, target, "sampled", alternatives=alternatives, notes=tuple(notes), **sizes)  # type: ignore[arg-type]


def _job(source: Any, settings: dict[str, Any]) -> Job:
    if not isinstance(source, DataLoader):
        if settings.get("num_workers") == "auto" or {"exact", "memory_budget"} & settings.keys():
            return _job(SafeDataLoader(source, **settings), {})
        settings = dict(settings)
        batch_size = settings.pop("batch_size", "auto" if settings.get("batch_sampler") is not None else 1)
        try:
            return Job.checked(source, batch_size, False, settings)
        except (TypeError, ValueError) as error:
            raise _renamed(error) from None
    given = {name: value for name in _COPIED if (value := getattr(source, name)) is not None}
    if source.batch_sampler is not None and source.batch_size is None:
        given["batch_sampler"] = source.batch_sampler
    else:
        given |= {"batch_size": source.batch_size, "drop_last": source.drop_last}
        if not isinstance(source.dataset, torch.utils.data.IterableDataset):
            given["sampler"] = source.sampler
    return Job(source.dataset, given, False)


def _profile(job: Job, machine: Snapshot) -> Profile:
    if multiprocessing.current_process().daemon:
        raise RuntimeError("a dataset is read in a child, which a daemonic process may not have. Ask in the main one.")
    room = Room(machine, None)
    try:
        with Bench(job, time.monotonic() + _PATIENCE_SECONDS, room.allowance_bytes) as bench:
            return Sweep(job, bench, room, _AS_FOR_A_SWEEP_OF_SECONDS, None).profile
    except TimeoutError:
        raise TimeoutError(
            f"the dataset gave no batch in {_PATIENCE_SECONDS:.0f} s. Look for a lock or a read that never returns."
        ) from None
    except Exception as error:
        raise _renamed(error) from None


def _renamed(error: Exception) -> Exception:
    """The reading is shared with `recommend`, whose name is in its messages."""
    error.args = tuple(
        type(each)(each.replace("recommend()", "tensor_budget()").replace(". Omit it to have it chosen", ""))
        if isinstance(each, str)
        else each
        for each in error.args
    )
    return error


def _footprint(job: Job, profile: Profile, workers: int, commit: bool) -> Footprint:
    grown_bytes = int(profile.growth_bytes_per_sample * (profile.epoch_samples or 0))
    if profile.growth_cap_bytes is not None:  # Copy-on-write, which ends when each worker has its own copy.
        grown_bytes = min(grown_bytes, workers * profile.growth_cap_bytes)
    worker = expected_worker(job.forks, torch_has_gpu_support(), rough_own_usage())
    # The samples of one batch, which are held while they are collated.
    working_bytes = profile.sample_bytes * min(profile.batch_size, profile.epoch_samples or profile.batch_size)
    rest_bytes = counted(worker, commit) + max(0, profile.held_bytes - working_bytes)
    return Footprint(rest_bytes, grown_bytes, 0, working_bytes, profile.batch_bytes)
