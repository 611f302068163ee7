"""Wraps every private torch name that the engine uses. `incompatibility` reports whether this torch still has them."""

import contextlib
import functools
import json
import operator
import pkgutil
import sys
import types
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, IterDataPipe, MapDataPipe, RandomSampler, get_worker_info, graph_settings

_missing: list[str] = []


def _find(name: str) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        _missing.append(name.replace(":", "."))
        return None


if TYPE_CHECKING:
    from torch.utils.data.dataloader import _BaseDataLoaderIter

    BaseIterator = _BaseDataLoaderIter
else:
    BaseIterator = _find("torch.utils.data.dataloader:_BaseDataLoaderIter") or object

ExceptionWrapper = _find("torch._utils:ExceptionWrapper")
collate = _find("torch.utils.data._utils.collate:collate")
collate_fn_map = _find("torch.utils.data._utils.collate:default_collate_fn_map")
stock_collate_tensors = _find("torch.utils.data._utils.collate:collate_tensor_fn")
numpy_seed = _find("torch.utils.data._utils.worker:_generate_state")
pin_memory = _find("torch.utils.data._utils.pin_memory:pin_memory")
stock_iterator = _find("torch.utils.data:DataLoader._get_iterator")
sparse_values = _find("torch:Tensor._values")
is_profiling = _find("torch:_C._autograd._profiler_enabled")
world_size_and_rank = _find("torch.utils.data.dataloader:_get_distributed_settings")
uncompiled = _find("torch:_disable_dynamo") or (lambda function: function)
"""Like `torch.compiler.disable`, but it delays the slow import of Dynamo until the function is first called."""
may_be_compiled = getattr(_find("torch:_C._dynamo.eval_frame"), "get_eval_frame_callback", None) or functools.partial(
    sys.modules.get, "torch._dynamo"
)
"""Returns a true value if Dynamo would compile a function called now. On older torch: if Dynamo has been imported."""
autograd_count = _find("torch.autograd:_get_sequence_nr")
"""Returns a number that grows whenever this thread records an operation for `backward`."""
set_worker_signal_handlers = _find("torch:_C._set_worker_signal_handlers")
"""Makes a crash print its signal, and makes the parent's SIGTERM end the worker whatever handler it inherited."""

_worker = _find("torch.utils.data._utils:worker")
_WorkerInfo = _find("torch.utils.data._utils.worker:WorkerInfo")
_MapFetcher = _find("torch.utils.data._utils.fetch:_MapDatasetFetcher")
_IterableFetcher = _find("torch.utils.data._utils.fetch:_IterableDatasetFetcher")
_share_seed = _find("torch.utils.data.dataloader:_share_dist_seed")


@functools.cache
def incompatibility() -> str:
    """Describe a private torch name that is missing or behaves differently. Return an empty string if there is none."""
    if _missing:
        return f"{_missing[0]} is gone"
    try:
        _self_test()
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return ""


def _self_test() -> None:
    loader: DataLoader[Any] = DataLoader(["row"])  # type: ignore[arg-type]
    [index], _ = index_sampler(loader), length_promised(loader)
    stack = functools.partial(collate, collate_fn_map=collate_fn_map)
    mapped, streamed = (make_fetcher(["row"], iterable, collates(loader), stack, False) for iterable in (False, True))
    previous = swap_worker_info(info := make_worker_info(0, 1, 0, None))
    is_seen = get_worker_info() is info
    swap_worker_info(previous)
    fetches = mapped.fetch(index) == streamed.fetch(index) == mapped.dataset
    if not (is_seen and fetches and streamed.dataset_iter and not streamed.ended and len(numpy_seed(0, 0)) == 4):
        raise TypeError("a worker's parts act in a new way")


def call_uncompiled(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call a function with Dynamo switched off, if this is inside `torch.compile`."""
    if torch.compiler.is_dynamo_compiling() or may_be_compiled():
        return _call_without_dynamo(function, *arguments)
    return function(*arguments)


_call_without_dynamo = uncompiled(lambda function, *arguments: function(*arguments))


def index_sampler(loader: DataLoader[Any]) -> Iterable[Any]:
    sampler: Iterable[Any] = loader._index_sampler
    return sampler


def length_promised(loader: DataLoader[Any]) -> int | None:
    """Return the length that an iterable dataset reported to `len(loader)`, or None if it was never asked."""
    length: int | None = loader._IterableDataset_len_called
    return length


def samples_asked_of(sampler: RandomSampler) -> int | None:
    """Return the `num_samples` that was passed. If none was, the public property calls the dataset's `__len__`."""
    return vars(sampler).get("_num_samples")


def collates(loader: DataLoader[Any]) -> bool:
    return bool(loader._auto_collation)


def make_fetcher(dataset: Any, iterable: bool, batched: bool, collate_fn: Any, drop_last: bool) -> Any:
    return (_IterableFetcher if iterable else _MapFetcher)(dataset, batched, collate_fn, drop_last)


def make_worker_info(lane: int, lanes: int, seed: int, dataset: Any) -> Any:
    return _WorkerInfo(id=lane, num_workers=lanes, seed=seed, dataset=dataset)


def swap_worker_info(info: Any) -> Any:
    previous, _worker._worker_info = _worker._worker_info, info
    return previous


def keep_new_storages_private() -> None:
    """Stop this worker's collate functions from allocating in /dev/shm, as those copied from stock's (PyG's) do."""

    def zeroed(size_bytes: int, *, device: Any = "cpu") -> torch.UntypedStorage:
        # New shared memory is zeroed too.
        return torch.zeros(size_bytes, dtype=torch.uint8, device=device).untyped_storage()

    torch.UntypedStorage._new_shared = staticmethod(zeroed)  # type: ignore[method-assign]


def is_datapipe(dataset: object) -> bool:
    return isinstance(dataset, IterDataPipe | MapDataPipe)


def datapipe_group(dataset: object) -> Any:
    """Return a new process group in which ranks agree on a datapipe's shuffle seed, or None if none is needed."""
    needed = isinstance(dataset, IterDataPipe) and dist.is_available() and dist.is_initialized()
    return dist.new_group(backend="gloo") if needed else None


def draw_datapipe_seed(loader: DataLoader[Any], group: Any) -> int | None:
    if not isinstance(loader.dataset, IterDataPipe):
        return None
    seed: int = _share_seed(loader.generator, group)
    return seed


def seed_datapipe(dataset: Any, seed: int | None) -> None:
    if seed is not None:
        graph_settings.apply_random_seed(dataset, torch.Generator().manual_seed(seed))


def shard_datapipe(dataset: Any, shards: int, shard: int) -> None:
    if is_datapipe(dataset):
        graph_settings.apply_sharding(dataset, shards, shard)


def default_store() -> Any:
    """Return the default process group's key-value store."""
    return dist.distributed_c10d._get_default_store()


def collectives_started(group: Any = None) -> int:
    """Return how many collectives this rank has started in a group, or in all of its groups."""
    groups: list[Any] = list(dist.distributed_c10d._world.pg_map) if group is None else [group]
    total = 0
    for each in groups:
        with contextlib.suppress(RuntimeError, AttributeError):  # Not every backend counts them.
            total += each._get_sequence_number_for_group()
    return total


def recorded_collectives() -> list[tuple[float, bool]]:
    """Return when each of the latest collectives began, and whether it has ended. Older torch records none."""
    names = "_dump_fr_trace_json", "_dump_nccl_trace_json"  # NCCL has a flight recorder of its own.
    dumps = [json.loads(dump()) for name in names if (dump := getattr(torch._C._distributed_c10d, name, None))]
    return [
        (entry.get("time_created_ns", 0) / 1e9, entry.get("retired", True) or entry.get("state") == "completed")
        for dump in dumps
        for entry in dump.get("entries", ())
    ]


without_torch_function = _find("torch:_C.DisableTorchFunction")
"""A context in which torch calls neither a subclass's `__torch_function__` nor a mode's."""
_tensor_version = _find("torch:Tensor._version")


def tensor_version(tensor: torch.Tensor) -> int | None:
    """Return the number of in-place operations on a tensor. A tensor made in inference mode has no such count."""
    with without_torch_function():
        return None if torch.Tensor.is_inference(tensor) else int(_tensor_version.__get__(tensor))


_rebuild_subclass = _find("torch._tensor:_rebuild_from_type_v2")
_DENSE_REBUILDERS = _find("torch._utils:_rebuild_tensor_v2"), _find("torch._utils:_rebuild_tensor_v3")
_rebuild_from_descriptor = _find("torch.multiprocessing.reductions:rebuild_storage_fd")
_rebuild_from_name = _find("torch.multiprocessing.reductions:rebuild_storage_filename")
_get_shared_fd = _find("torch:UntypedStorage._get_shared_fd")


def with_plain_tensor(reduced: Any) -> Any:
    """Rewrite a tensor subclass's reduction so that it holds a plain tensor in place of the whole storage."""
    if reduced[0] is not _rebuild_subclass or reduced[1][0] not in _DENSE_REBUILDERS:
        return reduced
    rebuild, kind, arguments, state = reduced[1]
    return _rebuild_subclass, (operator.getitem, kind, ([rebuild(*arguments)], 0), state), *reduced[2:]


def shared_descriptor(storage: torch.UntypedStorage) -> int | None:
    """Return a shared storage's descriptor: -1 for a mapped file, and None for one that is shared by name."""
    try:
        return int(_get_shared_fd(storage))
    except RuntimeError:
        return -1 if getattr(storage, "filename", None) else None


def shared_name(storage: torch.UntypedStorage) -> tuple[Any, ...]:
    """Return what `storage_from_name` needs. The memory stays until that is called."""
    name = tuple(storage._share_filename_cpu_())
    storage._shared_incref()
    return name


def storage_from_name(name: tuple[Any, ...]) -> torch.UntypedStorage:
    storage: torch.UntypedStorage = _rebuild_from_name(torch.UntypedStorage, *name)
    return storage


def storage_from_descriptor(descriptor: int, size_bytes: int) -> torch.UntypedStorage:
    """Close the descriptor, and return the storage that this process has for its memory, or else a new one."""
    handle = types.SimpleNamespace(detach=lambda: descriptor)
    storage: torch.UntypedStorage = _rebuild_from_descriptor(torch.UntypedStorage, handle, size_bytes)
    return storage
