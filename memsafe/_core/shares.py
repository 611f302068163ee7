"""Divides the free memory and file descriptors among the pools of a process, and among the ranks of a node."""

from collections.abc import Sequence
from typing import NamedTuple

from memsafe._core.estimate import NOTHING, counted
from memsafe._system.limits import Limit, ProcessUsage

SHARE_OF_HEADROOM = 0.8


class Reservation(NamedTuple):
    """The memory and file descriptors that one pool holds and has reserved, as the other pools see them."""

    owner: int = 0
    """The pool's loader. The pools of one loader share its budget."""
    held: ProcessUsage = NOTHING
    planned: ProcessUsage = NOTHING
    """What the pool may come to hold under its present plan. It is zero while the pool is idle."""
    wanted: ProcessUsage = NOTHING
    """What the pool would hold with no limit. It is zero while the pool is idle."""
    mapped_bytes: int = 0
    """The part of `held` that the caller's own process has mapped."""
    descriptors: int = 0
    wanted_descriptors: int = 0
    can_release: bool = False


def allowance_bytes(
    own: Reservation,
    others: Sequence[Reservation],
    limit: Limit,
    ranks: int,
    most_free_bytes: int = 0,
    unseen_bytes: int = 0,
) -> int:
    """Return what a pool may hold under a limit, if it holds `unseen_bytes` more than its reservation shows."""
    if limit.per_process:
        return int(SHARE_OF_HEADROOM * (limit.headroom_bytes + own.mapped_bytes))
    held = held_bytes((own, *others), limit)
    total_bytes = limit.headroom_bytes / ranks + held + unseen_bytes
    if ranks > 1:  # A rank that starts first must leave the others their part of what was ever free.
        total_bytes = min(total_bytes, max(most_free_bytes, limit.headroom_bytes + held) / ranks)
    return _memory_left(SHARE_OF_HEADROOM * total_bytes, others, limit.counts_commit)


def budget_left_bytes(own: Reservation, others: Sequence[Reservation], budget_bytes: int) -> int:
    """Return what is left of a loader's budget after its other live iterators."""
    return _memory_left(budget_bytes, [other for other in others if other.owner == own.owner], False)


def descriptors_left(others: Sequence[Reservation], descriptors: int) -> int:
    return _left(descriptors, [(other.descriptors, other.wanted_descriptors) for other in others])


def is_overdrawn(reservations: Sequence[Reservation], limit: Limit, ranks: int) -> bool:
    """Return whether the pools together already hold more than their share of a limit."""
    held = held_bytes(reservations, limit)
    return not limit.per_process and held > SHARE_OF_HEADROOM * (limit.headroom_bytes / ranks + held)


def held_bytes(reservations: Sequence[Reservation], limit: Limit) -> int:
    commit = limit.counts_commit
    return sum(counted(reservation.held, commit) for reservation in reservations)


def _memory_left(total_bytes: float, others: Sequence[Reservation], commit: bool) -> int:
    needs = [(max(counted(o.held, commit), counted(o.planned, commit)), counted(o.wanted, commit)) for o in others]
    return _left(total_bytes, needs)


def _left(total: float, others: Sequence[tuple[int, int]]) -> int:
    """Return what is left when each other pool keeps what it has, and gets what it wants up to an equal share."""
    fair_share = total / (1 + sum(wanted > 0 for _, wanted in others))
    return max(0, int(total - sum(max(taken, min(wanted, fair_share)) for taken, wanted in others)))
