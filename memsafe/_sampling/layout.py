"""Describes how a loader divides an epoch among ranks and into batches."""

import os
from typing import Any, NamedTuple

from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, RandomSampler, SequentialSampler

from memsafe._inspection import passive
from memsafe._sampling.samplers import attributes, samplers
from memsafe._torch import torch_private

# The attributes by which samplers of torch, Accelerate and others know their share.
_RANK_NAMES = ("rank", "process_index", "global_rank")
_RANKS_NAMES = ("num_replicas", "num_processes", "world_size")
_KNOWN_PACKAGES = ("torch", "accelerate", "lightning", "lightning_fabric", "pytorch_lightning")
_CUT = BatchSampler.__iter__


class Layout(NamedTuple):
    """What a checkpoint must know of the old loader to tell which samples all of its ranks had delivered."""

    ranks: int = 1
    """How many ranks the sampler divides the epoch among."""
    world_size: int = 1
    classes: tuple[str, ...] = ()
    """The name of each sampler's class, in the order of `samplers`."""
    stock: str = ""
    """One of "sequential", "random" and "distributed" if a few numbers give the whole order. Otherwise empty."""
    in_order: bool = True


def layout_of(loader: DataLoader[Any]) -> Layout:
    shares = shares_of(loader)
    return Layout(
        ranks=shares[0].ranks if shares else 1,
        world_size=_world_size_and_rank()[0],
        classes=tuple(type(each).__name__ for each in samplers(loader)),
        stock=stock_kind(loader),
        in_order=bool(getattr(loader, "in_order", True)) or not loader.num_workers,
    )


class Share(NamedTuple):
    """A sampler that gives one rank's part of an epoch."""

    attributes: dict[str, Any]
    rank_name: str
    ranks: int


def shares_of(loader: DataLoader[Any]) -> list[Share]:
    found = []
    for own in map(attributes, samplers(loader)):
        rank_name, ranks_name = _number_among(own, _RANK_NAMES), _number_among(own, _RANKS_NAMES)
        if rank_name and ranks_name and own[ranks_name] > 0:
            found.append(Share(own, rank_name, own[ranks_name]))
    return found


def rank_of(loader: DataLoader[Any]) -> int:
    for own in map(attributes, samplers(loader)):
        if (name := _number_among(own, _RANK_NAMES)) and own[name] >= 0:
            return int(own[name])
    return _world_size_and_rank()[1]


def flat_sampler(loader: DataLoader[Any]) -> Any:
    """Return the sampler of single indices if torch's own batching, or none, is all that follows it. Otherwise None."""
    if loader.batch_sampler is None:
        return loader.sampler
    return loader.batch_sampler.sampler if type(loader.batch_sampler) is BatchSampler else None


def stock_kind(loader: DataLoader[Any]) -> str:
    sampler = flat_sampler(loader)
    if type(sampler) is RandomSampler:
        return "" if sampler.replacement or torch_private.samples_asked_of(sampler) else "random"
    return {SequentialSampler: "sequential", DistributedSampler: "distributed"}.get(type(sampler), "")


def is_known_to_repeat(loader: DataLoader[Any]) -> bool:
    """Return whether the order comes only from code of torch or a framework, which draws from known generators."""
    methods = (passive.class_attribute(type(each), "__iter__") for each in samplers(loader))
    return all(getattr(each, "__module__", "").partition(".")[0] in _KNOWN_PACKAGES for each in methods)


def fixed_batches(loader: DataLoader[Any]) -> tuple[int, bool] | None:
    """Return the batch size and `drop_last` if batches are plain runs of indices, which may be cut anew."""
    cutters = [each for each in samplers(loader) if passive.class_attribute(type(each), "__iter__") is _CUT]
    return (cutters[0].batch_size, bool(cutters[0].drop_last)) if len(cutters) == 1 else None


def _number_among(own: dict[str, Any], names: tuple[str, ...]) -> str | None:
    return next((each for name in names for each in (name, f"_{name}") if type(own.get(each)) is int), None)


def _world_size_and_rank() -> tuple[int, int]:
    """Ask the process group, or else the launcher's variables."""
    world_size, rank = torch_private.world_size_and_rank()
    if world_size == 1 and (named := os.environ.get("RANK", "")).isdecimal():
        size = os.environ.get("WORLD_SIZE", "")
        return int(size) if size.isdecimal() else 1, int(named)
    return world_size, rank
