"""Implements `even_ranks`: before each batch, the ranks agree through the key-value store that all of them have one.

A round is named by the number of collectives so far and the rounds since the last of those. So the ranks fall into step
again at their next collective, even after one of them has peeked at a loader or run one alone.
"""

import contextlib
import time
import weakref
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist

from memsafe._runtime.reporter import Reporter
from memsafe._torch import torch_private

GRACE_SECONDS = 10.0
_MAX_MISSES = 3
_FIRST_POLL_SECONDS, _LAST_POLL_SECONDS = 5e-5, 0.02
_MISSED = b"missed"


@dataclass
class _Rounds:
    """The rounds of one kind of loader."""

    collectives: int = -1
    count: int = 0
    is_missed: bool = False
    """Whether a rank has failed to come since the last collective."""
    previous: str = ""


_rounds: "weakref.WeakKeyDictionary[Any, dict[str, _Rounds]]" = weakref.WeakKeyDictionary()


class Agreement:
    """One pass's part in the rounds.

    It waits only briefly until it has both met the others and run a collective, since they may not use this loader.
    """

    def __init__(self, key: str, reporter: Reporter) -> None:
        self._key, self._reporter = key, reporter
        self._rounds = _rounds.setdefault(dist.group.WORLD, {}).setdefault(key, _Rounds())
        self._collectives_at_start = torch_private.collectives_started()
        self._has_met, self._misses = False, 0
        self.has_ended = False

    def goes_on(self, has_batch: bool) -> bool:
        """Return whether every rank has another batch."""
        if self.has_ended:
            return False
        smallest = self._smallest_unless_alone(int(has_batch))
        self.has_ended = not (has_batch if smallest is None else smallest)
        if smallest == 0:
            with contextlib.suppress(RuntimeError):
                _leave_before_rank_0(torch_private.default_store(), self._rounds.previous)
        return not self.has_ended

    def smallest(self, number: int, seconds: float | None = None) -> int | None:
        """Return the smallest of all ranks' numbers, or None if one does not come within `seconds`."""
        store, rounds, result = torch_private.default_store(), self._current_rounds(), _MISSED
        seconds = store.timeout.total_seconds() if seconds is None else seconds
        rounds.count += 1
        with contextlib.suppress(RuntimeError):  # The rank that hosted the store has exited.
            result = self._meet(store, f"{self._key}/round/{rounds.collectives}.{rounds.count}", number, seconds)
        return None if result == _MISSED else int(result)

    def _smallest_unless_alone(self, number: int) -> int | None:
        is_alone = not dist.is_initialized() or (self._misses >= _MAX_MISSES and not self._has_met)
        if is_alone or self._current_rounds().is_missed:
            return None
        is_in_step = self._has_met and torch_private.collectives_started() != self._collectives_at_start
        if (smallest := self.smallest(number, None if is_in_step else GRACE_SECONDS)) is not None:
            self._has_met = True
            return smallest
        self._rounds.is_missed, self._misses = True, self._misses + 1
        self._reporter.warn_once(
            "even ranks",
            "even_ranks waited, but not every rank came for a batch of this loader. This rank goes on alone until its "
            "next collective. If only some ranks use this loader, leave the option off for it.",
        )
        return None

    def _current_rounds(self) -> _Rounds:
        rounds, collectives = self._rounds, torch_private.collectives_started(dist.group.WORLD)
        if collectives != rounds.collectives:
            rounds.collectives, rounds.count, rounds.is_missed = collectives, 0, False
        return rounds

    def _meet(self, store: Any, key: str, number: int, seconds: float) -> bytes:
        """The last rank to come writes the result, unless another has given up first. So all ranks get the same one."""
        previous, self._rounds.previous = self._rounds.previous, key
        store.append(f"{key}/numbers", f"{number} ")
        if store.add(f"{key}/count", 1) == dist.get_world_size():
            smallest = min(map(int, store.get(f"{key}/numbers").split()))
            result = bytes(store.compare_set(f"{key}/result", "", str(smallest)))
            for part in ("numbers", "count", "result") if previous else ():
                store.delete_key(f"{previous}/{part}")
            return result
        _wait_for(store, [f"{key}/result"], seconds)
        return bytes(store.compare_set(f"{key}/result", "", _MISSED))


def _leave_before_rank_0(store: Any, key: str) -> None:
    """Rank 0 often hosts the store, so it must not exit before the others have read that the epoch is over."""
    if dist.get_rank():
        store.set(f"{key}/left/{dist.get_rank()}", "")
        return
    _wait_for(store, keys := [f"{key}/left/{rank}" for rank in range(1, dist.get_world_size())], GRACE_SECONDS)
    for each in keys:
        store.delete_key(each)


def _wait_for(store: Any, keys: list[str], seconds: float) -> None:
    """The store's own `wait` would hold up signal handlers and other threads."""
    deadline, pause_seconds = time.monotonic() + seconds, _FIRST_POLL_SECONDS
    while not store.check(keys) and time.monotonic() < deadline:
        time.sleep(pause_seconds)
        pause_seconds = min(1.2 * pause_seconds, _LAST_POLL_SECONDS)
