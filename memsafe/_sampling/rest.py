"""Gives the rest of an epoch: the sampler's order without the samples that have been seen, cut and shared out anew."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import BatchSampler, DataLoader

from memsafe._sampling import indices, trials
from memsafe._sampling.layout import fixed_batches, flat_sampler, rank_of, shares_of, stock_kind
from memsafe._sampling.ledger import Ledger
from memsafe._sampling.samplers import SamplerSnapshot
from memsafe._sampling.tally import Keys, PackedTally, Tally, distinct, keys_of, samples_of
from memsafe._torch import torch_private

_CHUNK_SAMPLES = 1 << 16
_CANNOT_SHARE = (
    "this loader state cannot be resumed: the rest of the epoch must be shared out again, and {}. {}, or resume with "
    "the old settings. To start the epoch again instead, do not load the loader's state."
)


class StockOrder(NamedTuple):
    """The whole order of an epoch of `SequentialSampler`, `RandomSampler` or `DistributedSampler`."""

    length: int
    generator: bytes | None = None
    """The state of the generator that shuffles it, if any does."""

    @classmethod
    def seeded(cls, length: int, seed: int) -> "StockOrder":
        return cls(length, torch.Generator().manual_seed(seed).get_state().numpy().tobytes())

    def keys(self) -> Keys:
        if self.generator is None:
            return np.arange(self.length)
        generator = torch.Generator().set_state(torch.frombuffer(bytearray(self.generator), dtype=torch.uint8))
        return torch.randperm(self.length, generator=generator, device="cpu").numpy()


class Part(NamedTuple):
    """The samples that one earlier run delivered: those in `tally`, or else the first `taken` that `order` had left."""

    tally: PackedTally | None = None
    order: StockOrder | None = None
    taken: int = 0
    skipped: tuple[int, ...] = ()
    """Samples among those taken that had not arrived, with `in_order=False`."""


class Rest(NamedTuple):
    """What earlier runs delivered of an epoch."""

    parts: tuple[Part, ...]
    is_shared: bool = False
    """True if the parts cover all ranks, and the ranks share out what is left. False if each goes on by itself."""

    def seen(self) -> Tally:
        seen = Tally()
        for part in self.parts:
            if part.order:
                keys = without(part.order.keys(), seen)[: part.taken]
                seen = seen.plus(keys[~np.isin(keys, part.skipped)] if part.skipped else keys)
            elif part.tally:
                seen = seen.plus(Tally.unpack(part.tally).keys())
        return seen


def own_batches(loader: DataLoader[Any], seen: Tally, first_pull: SamplerSnapshot | None) -> Iterator[Any]:
    """Return the batches of this rank's own samples that are not in `seen`."""
    if type(loader.batch_sampler) is BatchSampler:  # `drop_last` must wait until the new end.
        samples = trials.started(loader, flat_sampler(loader), first_pull)
        return recut(loader, seen.unseen(_cut(samples, 1024), True))
    batches = trials.started(loader, torch_private.index_sampler(loader), first_pull)
    return recut(loader, seen.unseen(batches, loader.batch_sampler is not None))


def recut(loader: DataLoader[Any], batches: Iterator[Any]) -> Iterator[Any]:
    """Fill up batches that have lost samples. Those of a custom batch sampler are left, since it chose what may mix."""
    if not (fixed := fixed_batches(loader)):
        return batches
    size, drop_last = fixed
    samples = itertools.chain.from_iterable(samples_of(batch, True) for batch in batches)
    return (batch for batch in _cut(samples, size) if len(batch) == size or not drop_last)


def shared_batches(
    loader: DataLoader[Any], seen: Tally, first_pull: SamplerSnapshot | None, ledger: Ledger | None
) -> Iterator[Any]:
    """Return this rank's share of all ranks' samples that are not in `seen`. `ledger` records all ranks' batches."""
    share, rank, fixed = shares_of(loader)[0], rank_of(loader), fixed_batches(loader)
    batched, drops = loader.batch_sampler is not None, bool(share.attributes.get("drop_last"))
    if stock_kind(loader):
        sampler = flat_sampler(loader)
        length, seed = len(sampler.dataset), sampler.seed + sampler.epoch
        whole = (StockOrder.seeded(length, seed) if sampler.shuffle else StockOrder(length)).keys()
        steps = _deal_samples(without(whole, seen), whole, share.ranks, fixed, drops)
    else:
        order = whole_order(loader, first_pull, is_for_real=True)
        left = list(seen.unseen(iter(order), batched))
        if fixed or not (batched or any(type(index) is list for index in order[:1])):
            left_samples, samples = (_objects(each, batched) for each in (left, order))
            steps = _deal_samples(left_samples, samples, share.ranks, fixed, drops)
        else:
            steps = _deal_batches(left, order, share.ranks)

    def own(step: list[Any]) -> Any:
        if ledger:
            ledger.record([sample for index in step for sample in samples_of(index, batched)])
        return step[rank].tolist() if fixed else step[rank]

    return map(own, steps)


def whole_order(loader: DataLoader[Any], first_pull: SamplerSnapshot | None, *, is_for_real: bool = False) -> list[Any]:
    """Return what all ranks get in this epoch, without padding, by running the sampler as each of them.

    If `is_for_real`, it is also run once for good, since a sampler may count its passes.
    """
    shares, fixed = shares_of(loader), fixed_batches(loader)
    ranks, batched = shares[0].ranks if shares else 1, loader.batch_sampler is not None
    is_flat = type(loader.batch_sampler) is BatchSampler
    sampler = flat_sampler(loader) if is_flat else torch_private.index_sampler(loader)
    most = trials.most_samples(len(loader.dataset)) // ranks + 2  # type: ignore[arg-type]

    def run() -> list[Any]:
        source = itertools.islice(trials.started(loader, sampler, first_pull), most)
        if len(shard := list(source if is_flat else map(indices.detached, source))) == most:
            raise ValueError(_CANNOT_SHARE.format("the sampler does not seem to end", "Give it epochs"))
        return shard

    shards = []
    for rank in range(ranks):
        with trials.as_rank(loader, rank):
            shards.append(run())
    keys, *others = (keys_of(each, batched and not is_flat) for each in shards[:2])
    if others and len(keys) > 1 and np.array_equal(keys, others[0]):
        cause = "the sampler gives the same indices when its `rank` changes"
        raise ValueError(_CANNOT_SHARE.format(cause, "Have it pick its share in `__iter__`"))
    if is_for_real:
        run()
    order = [index for step in itertools.zip_longest(*shards) for index in step if index is not None]
    order = list(_cut(iter(order), 1024)) if is_flat else order
    keys = keys_of(order, batched)
    rows = distinct(keys)
    if not 0 < len(keys) - len(rows) < ranks * (1 if is_flat or not fixed else fixed[0]):
        return order
    padding = keys[Tally().plus(rows).cross_off(keys)]
    backwards = (samples_of(index, True)[::-1] if batched else index for index in reversed(order))
    return [index[::-1] if batched else index for index in Tally().plus(padding).unseen(backwards, batched)][::-1]


def _deal_samples(
    left: Any, whole: Any, ranks: int, fixed: tuple[int, bool] | None, drops: bool
) -> Iterator[list[Any]]:
    """Yield each step's batches as `DistributedSampler` would: padded from the order's start, or cut short."""
    size, drop_last = fixed or (1, False)
    if drops:
        left = left[: len(left) - len(left) % ranks]
    elif len(left) % ranks:
        left = np.concatenate([left, np.resize(whole[:ranks], -len(left) % ranks)])
    del whole
    for start in range(0, len(left), size * ranks):
        step = left[start : start + size * ranks]
        if len(step) == size * ranks or not drop_last:
            yield [step[rank::ranks] for rank in range(ranks)] if fixed else step.tolist()


def _deal_batches(left: list[Any], whole: list[Any], ranks: int) -> Iterator[list[Any]]:
    """Yield each step's batches. To even out the last step, halve batches, and repeat one only if none can be."""
    place = len(left)
    while len(left) % ranks and (place := place - 1) >= 0:
        if len(samples := samples_of(left[place], True)) > 1:
            left[place : place + 1] = samples[: len(samples) // 2], samples[len(samples) // 2 :]
            place += 2
    left += itertools.islice(itertools.cycle(samples_of(index, True)[:1] for index in whole), -len(left) % ranks)
    return _cut(iter(left), ranks)


def without(order: Keys, seen: Tally) -> Keys:
    if not seen.size_bytes:
        return order
    seen, chunks = seen.copy(), np.split(order, range(_CHUNK_SAMPLES, len(order), _CHUNK_SAMPLES))
    return np.concatenate([chunk[seen.cross_off(chunk)] for chunk in chunks])


def _objects(batches: Iterable[Any], batched: bool) -> Any:
    """Return the samples as an array of the sampler's own objects, since a dataset may rely on their type."""
    return np.fromiter((sample for index in batches for sample in samples_of(index, batched)), object)


def _cut(items: Iterator[Any], size: int) -> Iterator[list[Any]]:
    while batch := list(itertools.islice(items, size)):
        yield batch
        if len(batch) < size:  # Some iterators start again.
            return
