"""Works out from one rank's checkpoint which samples all ranks had delivered.

An order that is made again is trusted only if it gives the saving rank the indices that the checkpoint has a hash of.
"""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from memsafe._checkpoint.checkpoint import Checkpoint, length_of
from memsafe._sampling import trials
from memsafe._sampling.layout import flat_sampler, shares_of, stock_kind
from memsafe._sampling.ledger import Mark
from memsafe._sampling.rest import Part, StockOrder, whole_order, without
from memsafe._sampling.samplers import SamplerSnapshot, samplers
from memsafe._sampling.tally import Keys, Tally, keys_of
from memsafe._torch import torch_private


def by_this_rank(saved: Checkpoint) -> Part | None:
    """Return the samples that the checkpoint lists. After a shared rest, those are all ranks' samples."""
    return Part(saved.drawn.seen) if saved.drawn and saved.drawn.seen else None


def by_all_ranks(saved: Checkpoint, renamed: Checkpoint, loader: DataLoader[Any]) -> Part | None:
    """Return the samples delivered since `saved.rest`, or None if there is no telling.

    `renamed` is the same checkpoint with its attribute paths referring to this loader's samplers.
    """
    layout, is_shared = saved.layout, bool(saved.rest and saved.rest.is_shared)
    if not layout or (layout.ranks > 1 and (not layout.in_order or (saved.rest and not is_shared))):
        return None
    if layout.stock:
        return _stock_part(saved, loader)
    if (layout.ranks == 1 or is_shared) and (part := by_this_rank(saved)):
        return part
    if saved.rest or not saved.drawn or saved.drawn.delivered.batches != saved.batches:
        return None
    for guess in (_as_each_rank, _dealt_from_one_order):
        with contextlib.suppress(Exception):  # A sampler may well reject settings that it was not built with.
            if (keys := guess(renamed, saved, loader)) is not None:
                return Part(Tally().plus(keys).pack())
    return None


def marked_rank(saved: Checkpoint) -> int:
    """Return the rank whose indices the checkpoint has a hash of."""
    return saved.rank if not saved.drawn or saved.drawn.other_rank is None else saved.drawn.other_rank


def is_made_again(saved: Checkpoint, loader: DataLoader[Any]) -> bool:
    """Return whether this loader's sampler, run as the saving rank, gives what that rank had received."""
    with contextlib.suppress(Exception):
        return _matches(_run_as(marked_rank(saved), saved, loader), saved)
    return False


def _stock_part(saved: Checkpoint, loader: DataLoader[Any]) -> Part | None:
    assert saved.layout and saved.start
    kind, ranks, size = saved.layout.stock, saved.layout.ranks, saved.shape["batch_size"] or 1
    sampled = flat_sampler(loader).dataset if stock_kind(loader) == "distributed" else loader.dataset
    # A run that gave only the rest of an epoch has not noted the length.
    if not (length := (kind != "distributed" and saved.shape["dataset length"]) or length_of(sampled)):
        return None
    if (saved.start.numbers or {}).get("sampler0.batch_size", size) != size:  # The loop has changed it in this epoch.
        return None
    order: StockOrder | None = StockOrder(length)
    if kind == "distributed":
        order = _distributed_order(saved.start, length)
    elif kind == "random":
        order = _random_order(saved.first_pull or saved.start, length, len(saved.layout.classes) - 1)
    if order:
        left = without(order.keys(), saved.rest.seen()) if saved.rest else order.keys()
        first = left[: size * ranks][saved.rank % ranks :: ranks].tolist()
        expected = saved.first_index if isinstance(saved.first_index, list) else [saved.first_index]
        order = order if saved.first_index is None or first[: len(expected)] == expected[: len(first)] else None
    if saved.layout.in_order:
        return order and Part(None, order, saved.batches * size * ranks)
    skipped = keys_of((index for _, _, index in saved.pending), saved.shape["batch_size"] is not None)
    return order and Part(None, order, saved.pulled * size, tuple(skipped.tolist()))


def _distributed_order(start: SamplerSnapshot, length: int) -> StockOrder | None:
    """Return the order of a `DistributedSampler` that had these attributes, or None if no sampler had them."""
    numbers = start.numbers or {}
    for owner in (path.removesuffix("num_replicas") for path in numbers if path.endswith(".num_replicas")):
        seed, epoch, shuffle = (numbers.get(owner + name, 0) for name in ("seed", "epoch", "shuffle"))
        return StockOrder.seeded(length, seed + epoch) if shuffle else StockOrder(length)
    return None


def _random_order(start: SamplerSnapshot, length: int, place: int) -> StockOrder:
    if (state := start.members.get(f"sampler{place}.generator")) is not None:
        return StockOrder(length, state.cpu().numpy().tobytes())
    generator = torch.Generator().set_state(torch.frombuffer(bytearray(start.random.torch), dtype=torch.uint8))
    return StockOrder.seeded(length, int(torch.empty((), dtype=torch.int64, device="cpu").random_(generator=generator)))


def _as_each_rank(renamed: Checkpoint, saved: Checkpoint, loader: DataLoader[Any]) -> Keys | None:
    """Run this loader's samplers with the saved settings, as each of the old ranks."""
    assert saved.layout
    own = _run_as(marked_rank(saved), renamed, loader)
    if not _matches(own, saved) or (saved.layout.ranks > 1 and not shares_of(loader)):
        return None
    others = [_run_as(rank, renamed, loader) for rank in range(saved.layout.ranks) if rank != marked_rank(saved)]
    if saved.layout.ranks == 1:
        return own
    # Equal shares show that the sampler chose its share when it was built.
    return None if np.array_equal(own, others[0]) else np.concatenate([own, *others])


def _run_as(rank: int, saved: Checkpoint, loader: DataLoader[Any]) -> Keys:
    assert saved.start
    with trials.as_rank(loader, rank, saved.start.numbers):
        saved.start.restore(loader)
        # Ranks took equally many samples if batches had one size, so it does not matter how this loader cuts them.
        if saved.drawn and _had_even_batches(saved) and (sampler := flat_sampler(loader)) is not None:
            samples = trials.started(loader, sampler, saved.first_pull)
            count = saved.drawn.delivered.samples
            return keys_of(itertools.islice(samples, count), False)[:count]
        batches = trials.started(loader, torch_private.index_sampler(loader), saved.first_pull)
        return keys_of(itertools.islice(batches, saved.batches), loader.batch_sampler is not None)


def _had_even_batches(saved: Checkpoint) -> bool:
    return bool(saved.drawn and saved.drawn.delivered.samples == saved.batches * (saved.shape["batch_size"] or 1))


def _dealt_from_one_order(renamed: Checkpoint, saved: Checkpoint, loader: DataLoader[Any]) -> Keys | None:
    """Find an order that the old ranks took turns at, by sample or by batch. Their sampler may be gone from here."""
    assert saved.layout and saved.drawn
    ranks, samples = saved.layout.ranks, saved.drawn.delivered.samples
    for whole in _whole_orders(renamed, saved, loader):
        for turn in (1, max(1, samples // saved.batches)):
            taken = np.resize(whole, samples * ranks)
            if not samples % turn and _matches(taken.reshape(-1, ranks, turn)[:, marked_rank(saved)].ravel(), saved):
                return taken
    return None


def _whole_orders(renamed: Checkpoint, saved: Checkpoint, loader: DataLoader[Any]) -> Iterator[Keys]:
    assert renamed.start and saved.start
    if order := _distributed_order(saved.start, length_of(loader.dataset) or 0):
        yield order.keys()
    for place, name in enumerate(saved.layout.classes if saved.layout else ()):
        if name == "RandomSampler":  # Accelerate gives it a generator only when there are several ranks.
            yield _random_order(saved.first_pull or saved.start, length_of(loader.dataset) or 0, place).keys()
    with trials.undone(loader):
        renamed.start.restore(loader)
        trials.rewind_counters(loader, renamed.start, renamed.counters)
        current = keys_of(whole_order(loader, renamed.first_pull), loader.batch_sampler is not None)
    yield current
    if order := _distributed_order(
        saved.start, len(current)
    ):  # Lightning shuffles the order of a sampler that it wraps.
        yield current[order.keys()]
    for wrapped in samplers(loader)[1:] if saved.layout and saved.layout.ranks == 1 else ():
        with trials.undone(loader):
            renamed.start.restore(loader)
            batches = trials.bounded(trials.started(loader, wrapped, renamed.first_pull), len(current), None)
            alone = keys_of(batches, False)
        yield alone


def _matches(keys: Keys, saved: Checkpoint) -> bool:
    return saved.drawn is not None and Mark().after(saved.batches, keys) == saved.drawn.delivered
