"""Adapts a checkpoint to a loader with other ranks, another batch size or other workers, or refuses it."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from memsafe._base import notices
from memsafe._checkpoint import checkpoint, dataset_size, delivered
from memsafe._checkpoint.checkpoint import Checkpoint, SavedLane
from memsafe._inspection import randomness
from memsafe._lanes.state import LaneState
from memsafe._sampling import trials
from memsafe._sampling.layout import Layout, layout_of, rank_of
from memsafe._sampling.rest import Part, Rest
from memsafe._sampling.samplers import SamplerSnapshot

START_AGAIN = "To start the epoch again instead, do not load the loader's state."


def adapt(saved: Checkpoint, loader: DataLoader[Any]) -> Checkpoint:
    """Return the checkpoint from which this loader goes on. Raise `ValueError` if samples would be lost or repeated."""
    layout, shape, rank = layout_of(loader), checkpoint.shape_of(loader), rank_of(loader)
    changes = differences(_settings(saved.shape, saved.layout), _settings(shape, layout))
    is_stream = isinstance(loader.dataset, IterableDataset)
    if is_stream != (saved.shape["num_workers"] is not None):
        raise _refusal("only one of the two datasets is an `IterableDataset`", "Load it into the loader that saved it.")
    if not saved.finished:
        _check_length(saved, loader, shape, is_cut_alike=not changes)
        if is_stream and changes:
            raise _refusal(
                f"{changes}, and the rest of a stream cannot be shared out again",
                "Finish the epoch with the old settings, or load a state from between two epochs.",
            )
    renamed = _for_these_samplers(saved, layout)
    is_out_of_order = [position for position, _, _ in saved.pending] != list(range(saved.batches, saved.pulled))
    if not saved.finished and (changes or (is_out_of_order and not loader.num_workers)):
        return _for_another_layout(saved, renamed, loader, changes)
    saved = replace(renamed, shape=saved.shape if not changes else shape, layout=layout)
    if not saved.finished and not is_stream and _may_be_another_share(renamed, layout, rank):
        _check_position_applies(renamed, loader)
    if saved.rank != rank:
        saved = _for_another_rank(saved, loader)
    if saved.finished and is_stream and changes:
        if saved.start and (saved.continues_pool or not saved.num_workers):
            notices.warn(
                f"resuming with other settings: {changes}. What the stream keeps between epochs starts afresh."
            )
        saved = _with_new_lanes(saved, loader)
    elif saved.finished and differences(renamed.shape, shape) + changes:
        saved = replace(saved, pending=())  # Batches of the last epoch that persistent workers would have finished.
    if saved.num_workers != checkpoint.workers_of(loader):
        return _for_other_workers(saved, loader)
    return replace(saved, continues_pool=saved.continues_pool and loader.persistent_workers)


def differences(before: Mapping[str, Any], now: Mapping[str, Any]) -> str:
    """Describe how two shapes differ, or return an empty string. A length counts only if both sides know it."""
    unknown = [key for key in checkpoint.LENGTHS if before.get(key) is None or now.get(key) is None]
    changed = [key for key in now if key in before and key not in unknown and before[key] != now[key]]
    return "; ".join(f"{key} was {before[key]} and is {now[key]}" for key in changed)


def go_on_or_refuse(loader: DataLoader[Any], cause: str, fix: str) -> None:
    """Raise, since the position may stand for other samples. With `exact=False`, warn instead."""
    if getattr(loader, "exact", None) is not False:
        raise _refusal(
            cause, f"{fix} With exact=False it goes on from the saved batch, and may repeat or miss samples."
        )
    notices.warn(f"{cause}, so this epoch may repeat or miss samples. {fix}")


def as_rest(saved: Checkpoint, part: Part | None, *, is_shared: bool) -> Checkpoint:
    """Return a checkpoint at the start of what is left of the epoch once `part` has been delivered too."""
    parts = (*(saved.rest.parts if saved.rest else ()), *([part] if part else ()))
    by_position = saved.num_workers == "auto"
    return replace(
        saved,
        rest=Rest(parts, is_shared) if parts else None,
        shape=saved.shape | {"number of batches": None},
        base_seed=_another_seed(saved, saved.batches) if by_position else saved.base_seed,
        lanes=(SavedLane(),)
        if by_position
        else tuple(SavedLane(lane.state._replace(first=None)) for lane in saved.lanes),
        next_lane=saved.pending[0][1] if saved.pending else saved.next_lane,
        first_index=None,
        drawn=None,
        batches=0,
        pulled=0,
        pending=(),
        exhausted=False,
    )


def _refusal(cause: str, fix: str) -> ValueError:
    return ValueError(f"this loader state cannot be resumed: {cause}. {fix} {START_AGAIN}")


def _settings(shape: dict[str, Any], layout: Layout | None) -> dict[str, Any]:
    settings = {key: value for key, value in shape.items() if key not in checkpoint.LENGTHS}
    if layout:
        settings["the number of ranks"] = layout.ranks if shape["num_workers"] is None else layout.world_size
        settings["the sampler"] = f"of the {layout.stock} kind" if layout.stock else "not one of torch's usual three"
    return settings


def _check_length(saved: Checkpoint, loader: DataLoader[Any], shape: dict[str, Any], *, is_cut_alike: bool) -> None:
    keys = checkpoint.LENGTHS if is_cut_alike else checkpoint.LENGTHS[:1]
    before = saved.shape | {"dataset length": saved.shape["dataset length"] or _length_then(saved, loader, shape)}
    if changes := differences(before, {key: shape[key] for key in keys}):
        raise _refusal(changes, "Build the loader on the same data and ranks, or load a state from between two epochs.")


def _length_then(saved: Checkpoint, loader: DataLoader[Any], shape: dict[str, Any]) -> int | None:
    length = shape["dataset length"]
    return length and dataset_size.length_then(saved.dataset_sizes, loader.dataset, length)


def _for_another_layout(saved: Checkpoint, renamed: Checkpoint, loader: DataLoader[Any], changes: str) -> Checkpoint:
    layout, rank = layout_of(loader), rank_of(loader)
    is_same_rank = saved.rank == rank and saved.layout is not None and saved.layout[:2] == layout[:2]
    part, is_shared = delivered.by_all_ranks(saved, renamed, loader) if saved.batches else None, layout.ranks > 1
    if not part and is_same_rank and not (saved.rest and saved.rest.is_shared) and (saved.batches or saved.rest):
        part, is_shared = delivered.by_this_rank(saved), False
    is_own_rest = saved.rest and not saved.rest.is_shared and saved.layout and saved.layout.ranks > 1
    if (saved.batches and not part) or (is_own_rest and not is_same_rank):
        raise _refusal(
            f"{changes or 'it was saved out of order'}, and {_why_unknown(saved)}",
            "Finish the epoch with the old settings, or load a state from between two epochs.",
        )
    new = replace(
        as_rest(renamed, part, is_shared=is_shared), shape=checkpoint.shape_of(loader), layout=layout, rank=rank
    )
    if not (is_same_rank and saved.num_workers == checkpoint.workers_of(loader)):
        new = replace(_with_new_lanes(new, loader), base_seed=_another_seed(saved, saved.batches + (rank << 32)))
    notices.warn(
        f"resuming with other settings: {changes or 'there are no workers'}. The rest of this epoch has the samples "
        "that had not been delivered, in other batches and with other random augmentations."
    )
    return replace(new, shape=new.shape | {"number of batches": None}, initial_seed=str(torch.initial_seed()))


def _why_unknown(saved: Checkpoint) -> str:
    if not saved.layout:
        return "a state from this earlier memsafe does not say how the epoch was divided"
    if not saved.layout.in_order and saved.layout.ranks > 1:
        return "with in_order=False one rank cannot tell which batches the others had received"
    return "the sampler does not give the old order again, so there is no telling which samples had been delivered"


def _for_these_samplers(saved: Checkpoint, layout: Layout) -> Checkpoint:
    """Point the attribute paths at this loader's samplers. A framework wraps them only for several ranks."""
    if not saved.layout or saved.layout.classes == layout.classes:
        return saved
    old, new = saved.layout.classes, layout.classes
    free, places = dict(enumerate(new)), {}
    for place, name in enumerate(old):
        if (match := next((key for key, each in free.items() if each == name), None)) is not None:
            places[place] = match
            del free[match]
    if len(old) == len(new):  # A class that only has another name, or is another subclass.
        places |= {place: place for place in free if place not in places}
    owners = {f"sampler{before}": f"sampler{now}" for before, now in places.items()}

    def moved(values: dict[str, Any] | None) -> dict[str, Any]:
        paths = ((*path.partition("."), value) for path, value in (values or {}).items())
        return {
            owners.get(owner, owner) + dot + name: it for owner, dot, name, it in paths if not dot or owner in owners
        }

    def reordered(states: tuple[Any, ...]) -> tuple[Any, ...]:
        by_place = {places[place]: state for place, state in enumerate(states) if place in places}
        return tuple(map(by_place.get, range(len(new))))

    def snapshot(each: SamplerSnapshot | None) -> SamplerSnapshot | None:
        return each and SamplerSnapshot(
            each.random, moved(each.members), reordered(each.state_dicts), moved(each.numbers)
        )

    return replace(
        saved,
        members=moved(saved.members),
        counters=moved(saved.counters),
        start=snapshot(saved.start),
        first_pull=snapshot(saved.first_pull),
        sampler_states=reordered(saved.sampler_states),
    )


def _may_be_another_share(saved: Checkpoint, layout: Layout, rank: int) -> bool:
    """Return whether the checkpoint may describe other samples than this rank's, from a sampler that needs checking."""
    if not (saved.layout and saved.batches) or layout.stock in ("sequential", "distributed"):
        return False
    if not (layout.stock or saved.drawn):  # Its indices cannot be compared.
        return False
    is_shared = saved.rest and saved.rest.is_shared
    return not is_shared and (saved.rank != rank or saved.layout.world_size != layout.world_size)


def _check_position_applies(saved: Checkpoint, loader: DataLoader[Any]) -> None:
    """Raise unless this rank's first batches will be those that it had received, though the state is not its own."""
    assert saved.layout
    layout, seeded_alike = layout_of(loader), saved.initial_seed == str(torch.initial_seed())
    if (seeded_alike and layout.stock) or not trials.can_be_tried(loader):
        return
    if seeded_alike and not saved.rest and delivered.is_made_again(saved, loader):
        return
    length = checkpoint.length_of(loader.dataset)
    is_same_division = saved.layout.world_size == layout.world_size or layout.ranks > 1
    if not saved.rest and trials.is_fixed(loader, length):
        if is_same_division or delivered.is_made_again(saved, loader):
            return
    elif trials.draws_with_replacement(loader, length):
        return
    if is_same_division:
        cause = f"it is from rank {saved.rank}, and the order that rank {rank_of(loader)} had cannot be made from it"
        go_on_or_refuse(loader, cause, "Save and load a state on each rank, or use a `DistributedSampler`.")
    else:
        cause = (
            f"it is from {saved.layout.world_size} ranks, and the sampler gives another order with {layout.world_size}"
        )
        go_on_or_refuse(
            loader, cause, "Give the sampler `rank` and `num_replicas` attributes, which it reads each epoch."
        )


def _for_another_rank(saved: Checkpoint, loader: DataLoader[Any]) -> Checkpoint:
    """Adapt another rank's checkpoint: keep its position, and only the state that this rank would have shared."""
    seeded_alike, is_shared = saved.initial_seed == str(torch.initial_seed()), saved.rest and saved.rest.is_shared
    keeps_random = seeded_alike and not loader.worker_init_fn
    lanes = [replace(lane, state=_without_rows(lane.state, keeps_random)) for lane in saved.lanes]
    saved = replace(saved, start=saved.start and saved.start._replace(state_dicts=()), sampler_states=())
    if not keeps_random:
        saved = replace(saved, base_seed=_another_seed(saved, rank_of(loader)))
    if not (seeded_alike or (is_shared and not saved.finished)):
        epochs = {path: value for path, value in saved.members.items() if type(value) is int}
        start = saved.start and saved.start._replace(
            random=randomness.capture(), members={path: saved.start.members.get(path) for path in epochs}
        )
        saved = replace(saved, members=epochs, start=start, first_pull=None)
    if saved.drawn and not is_shared:
        saved = replace(saved, drawn=saved.drawn._replace(seen=None, other_rank=delivered.marked_rank(saved)))
    return replace(
        saved,
        rank=rank_of(loader),
        lanes=tuple(lanes),
        pending=tuple((position, lane, None) for position, lane, _ in saved.pending),
        first_index=None,
        without_workers=_without_rows(saved.without_workers, seeded_alike),
    )


def _without_rows(state: LaneState, keeps_random: bool) -> LaneState:
    stream = state.stream and state.stream.counts_only(keeps_random)
    return LaneState(state.random, None, stream, state.dataset_generators) if keeps_random else LaneState(stream=stream)


def _for_other_workers(saved: Checkpoint, loader: DataLoader[Any]) -> Checkpoint:
    new = _with_new_lanes(saved, loader)
    if saved.finished:
        return new
    notices.warn(
        f"this loader state was saved with num_workers={saved.num_workers}, not {new.num_workers}. The remaining "
        "batches have the same indices, but other random augmentations."
    )
    workers = len(new.lanes)
    return replace(
        new,
        base_seed=_another_seed(saved, saved.batches),
        first_pull=saved.first_pull or saved.start,
        pending=tuple((position, position % workers, index) for position, _, index in saved.pending if workers),
        pulled=saved.pulled if workers else saved.batches,
        next_lane=saved.pulled % workers if workers else 0,
    )


def _with_new_lanes(saved: Checkpoint, loader: DataLoader[Any]) -> Checkpoint:
    num_workers = checkpoint.workers_of(loader)
    lanes = () if saved.finished else (SavedLane(),) * checkpoint.lanes_for(num_workers)
    return replace(
        saved, num_workers=num_workers, continues_pool=False, lanes=lanes, next_lane=0, without_workers=LaneState()
    )


def _another_seed(saved: Checkpoint, salt: int) -> int:
    """Return a new base seed, so that lanes which start afresh do not repeat the epoch's first random numbers."""
    return (saved.base_seed + (salt + 1) * 1_000_003) % 2**62
