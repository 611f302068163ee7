"""Brings a loader's samplers to a checkpoint's position, by running them again and checking what they give.

If they give another order, the epoch goes on with the samples that the checkpoint does not list as delivered.
"""

import contextlib
import itertools
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch.utils.data import DataLoader

from memsafe._base import notices
from memsafe._checkpoint import adaptation, delivered
from memsafe._checkpoint.checkpoint import Checkpoint, length_of
from memsafe._inspection import randomness
from memsafe._inspection.dataset_contents import DatasetSnapshot
from memsafe._lanes import state_hooks
from memsafe._lanes.state_hooks import PickledState
from memsafe._sampling import indices, rest, trials
from memsafe._sampling.epoch import Epoch
from memsafe._sampling.feed import IndexFeed
from memsafe._sampling.layout import fixed_batches, layout_of
from memsafe._sampling.ledger import Ledger, Recorded
from memsafe._sampling.samplers import (
    SamplerSnapshot,
    capture_members,
    capture_numbers,
    restore_members,
    restore_numbers,
    samplers,
)
from memsafe._sampling.tally import Tally
from memsafe._torch import torch_private

_REPEATABLE = "Have the sampler draw its whole order as the epoch starts, from a seeded generator or its `epoch`."


class Position(NamedTuple):
    """Where the samplers have been brought."""

    saved: Checkpoint
    """The checkpoint to go on from, which is another one if the order could not be made again."""
    source: Iterator[Any]
    """The indices after those that had been drawn."""
    first_index: Any = None
    pending: dict[int, Any] = {}  # noqa: RUF012
    """The indices that the sampler now gave for the pending batches, by position."""


def between_epochs(loader: DataLoader[Any], saved: Checkpoint) -> None:
    # If a sampler has `set_epoch`, the user has already set the coming epoch's number, so keep that.
    settable = any(hasattr(sampler, "set_epoch") for sampler in samplers(loader))
    members = {path: value for path, value in saved.members.items() if not (settable and type(value) is int)}
    members = {**capture_members(loader), **members}
    if any(saved.sampler_states):
        with randomness.preserved():
            _load_samplers(loader, saved.sampler_states)
    restore_members(loader, members)
    restore_numbers(loader, saved.counters)


@contextlib.contextmanager
def rerun(loader: DataLoader[Any], saved: Checkpoint, feed: IndexFeed) -> Iterator[tuple[Epoch, Position]]:
    """Run the samplers to the saved position. On exit, set their saved generators and put back the global ones."""
    assert saved.start is not None
    members, numbers = capture_members(loader), capture_numbers(loader)
    with randomness.preserved():
        try:
            start = _rewind(loader, saved)
            position = _advance(loader, saved, feed)
        except BaseException:
            restore_members(loader, members)
            restore_numbers(loader, {path: numbers.get(path) for path in saved.counters})
            raise
        now = position.saved
        epoch = Epoch(now.base_seed, start, now.datapipe_seed, first_pull=now.first_pull, batches=now.batches)
        epoch.round, epoch.rest, epoch.first_index = now.round, now.rest, position.first_index
        if now.rest or now.pulled:  # The first indices have been drawn already.
            first_pull = now.first_pull or start
            epoch.first_pull = first_pull._replace(members=start.members | first_pull.members)
        yield epoch, position
    is_whole = saved.members.keys() >= saved.start.members.keys()  # False if it was saved during a draw.
    restore_members(loader, {**members, **saved.members} if is_whole else saved.members)
    # What running the sampler has not moved, the loop had changed.
    at_start, numbers = start.numbers or {}, capture_numbers(loader)
    unmoved = {path: value for path, value in saved.counters.items() if numbers.get(path) == at_start.get(path)}
    restore_numbers(loader, unmoved if position.saved is saved and not saved.rest else {})


def batches_left(loader: DataLoader[Any], saved: Checkpoint) -> int:
    """Return how many batches of map-style data an adapted checkpoint leaves in its epoch. This runs the sampler."""
    with trials.undone(loader):
        _rewind(loader, saved)
        source = _open(loader, saved, IndexFeed(loader, lambda _: None, None, False))
        return sum(1 for _ in trials.bounded(source, length_of(loader.dataset), None)) - saved.batches


def _rewind(loader: DataLoader[Any], saved: Checkpoint) -> SamplerSnapshot:
    """Set the samplers as they were when the epoch began, and return a snapshot of that for this loader."""
    assert saved.start is not None
    if any(saved.start.state_dicts) and _state_dicts_fit(loader, saved, saved.start):
        _load_samplers(loader, saved.start.state_dicts)
    saved.start.restore(loader)
    trials.rewind_counters(loader, saved.start, saved.counters)
    return saved.start._replace(members=capture_members(loader), numbers=capture_numbers(loader))


def _open(loader: DataLoader[Any], saved: Checkpoint, feed: IndexFeed) -> Iterator[Any]:
    """Return the epoch's indices from its start, recorded in a new ledger."""
    if not saved.rest:
        source = feed.recorded(feed.open())
        if saved.first_pull:
            saved.first_pull.restore(loader)
        return source
    if saved.rest.is_shared:
        return rest.shared_batches(loader, saved.rest.seen(), saved.first_pull, feed.new_ledger())
    return feed.recorded(_primed(rest.own_batches(loader, saved.rest.seen(), saved.first_pull)))


def _advance(loader: DataLoader[Any], saved: Checkpoint, feed: IndexFeed) -> Position:
    unwatched, found = _open(loader, saved, feed), {}
    if saved.rest and not feed.ledger:  # With no ledger, the first batch is what a later resume can check.
        found = dict(enumerate(itertools.islice(unwatched, 1)))
        unwatched = itertools.chain(list(found.values()), unwatched)
    source, ledger, batched = feed.watched(unwatched), feed.ledger, loader.batch_sampler is not None
    batches = _first_batches(source, saved, ledger, found)
    part, is_shared = delivered.by_this_rank(saved), bool(saved.rest and saved.rest.is_shared)
    # Keep what has not been seen on the way, since not every sampler can be started a second time.
    seen = Tally.unpack(part.tally) if part and part.tally and not is_shared else None
    owed = list(seen.unseen(batches, batched)) if seen else []
    deque(batches, maxlen=0)
    is_long_enough = saved.pulled == 0 or saved.pulled - 1 in found
    if is_long_enough and (_is_same_order(saved, ledger, found.get(0)) or _owes_no_sample(loader)):
        return Position(saved, source, found.get(0), found)
    if not part:
        if not is_long_enough:
            raise ValueError(
                f"this loader state cannot be resumed: {saved.pulled} batches had been drawn, and the sampler now "
                f"gives fewer. Build the loader on the same data. {adaptation.START_AGAIN}"
            )
        adaptation.go_on_or_refuse(loader, "the sampler gives another order than when the state was saved", _REPEATABLE)
        return Position(saved, source, found.get(0), found)
    notices.warn(
        "the sampler gives another order than when the state was saved, so the rest of this epoch has the samples that "
        f"had not been delivered, in other batches. For the same batches, h{_REPEATABLE[1:]}"
    )
    new = adaptation.as_rest(saved, part, is_shared=is_shared)
    if not seen:
        _rewind(loader, new)
        return Position(new, feed.watched(_open(loader, new, feed)))
    later = seen.unseen(Recorded(_unrecorded(unwatched)), batched) if is_long_enough else iter(())
    left = rest.recut(loader, itertools.chain(owed, later))
    if layout_of(loader).ranks > 1 and fixed_batches(loader) and not saved.rest:  # The ranks must stay in step.
        length = length_of(torch_private.index_sampler(loader))
        left = itertools.islice(left, length and max(0, length - saved.batches))
    return Position(new, feed.watched(feed.recorded(left)))


def _first_batches(
    source: Iterator[Any], saved: Checkpoint, ledger: Ledger | None, found: dict[int, Any]
) -> Iterator[Any]:
    """Yield the batches that had been drawn. The first, the last and the pending ones are also put in `found`."""
    pending = [position for position, _, _ in saved.pending]
    wanted, first_undelivered = {0, saved.pulled - 1, *pending}, min(pending, default=saved.batches)
    for position, index in zip(range(saved.pulled), Recorded(source) if ledger else source, strict=False):
        if position in wanted:
            found[position] = indices.detached(index)
        if ledger and ledger.is_full:
            ledger.fold(min(position, first_undelivered))
        yield index


def _is_same_order(saved: Checkpoint, ledger: Ledger | None, first_index: Any) -> bool:
    if saved.drawn and ledger and delivered.marked_rank(saved) == saved.rank:
        marks = saved.drawn.delivered, saved.drawn.pulled
        return all(ledger.mark_at(mark.batches) == mark for mark in marks if mark.batches <= saved.pulled)
    return saved.first_index is None or first_index is None or indices.as_plain(first_index) == saved.first_index


def _owes_no_sample(loader: DataLoader[Any]) -> bool:
    """Return whether the sampler draws with replacement. Leaving out what has been seen would only bias it."""
    return trials.can_be_tried(loader) and trials.draws_with_replacement(loader, length_of(loader.dataset))


def _unrecorded(source: Iterator[Any]) -> Iterator[Any]:
    return source.source if isinstance(source, Recorded) else source


def _primed(source: Iterator[Any]) -> Iterator[Any]:
    """Draw the first batch now, while the generators are still those of the epoch's start."""
    return itertools.chain(list(itertools.islice(source, 1)), source)


def _load_samplers(loader: DataLoader[Any], states: tuple[PickledState | None, ...]) -> None:
    for sampler, state in reversed([*zip(samplers(loader), states, strict=False)]):
        if state and state.pickled and state_hooks.has_hooks(sampler):
            state_hooks.load_sampler(sampler, state)


def _state_dicts_fit(loader: DataLoader[Any], saved: Checkpoint, start: SamplerSnapshot) -> bool:
    """Return whether loading the samplers' `state_dict`s reproduces the epoch's first indices.

    It does not if they describe an epoch that was abandoned early, which `__iter__` would have discarded.
    """
    snapshot = DatasetSnapshot(torch_private.index_sampler(loader))
    try:
        _load_samplers(loader, start.state_dicts)
        start.restore(loader)
        first_index = next(iter(torch_private.index_sampler(loader)), None)
        return bool(saved.rest) or saved.first_index in (None, indices.as_plain(first_index))
    except Exception:  # The sampler may create the objects that receive its state only in `__iter__`.
        return False
    finally:
        snapshot.restore()
