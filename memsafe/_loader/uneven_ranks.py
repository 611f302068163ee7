"""Warns when a rank waits in a collective for another whose loader has run out of batches.

A rank posts its count in the key-value store when a loop that ran collectives ends. A thread reads the others' counts
once its own rank is stuck, which torch's flight recorder shows. The loop itself does nothing for each batch.
"""

import atexit
import contextlib
import json
import os
import threading
import time
import weakref
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch.distributed as dist

from memsafe._base import notices
from memsafe._base.text import count
from memsafe._loader.state import Pass
from memsafe._torch import torch_private

TICK_SECONDS = 1.0
_STUCK_TICKS, _BACKOFF_TICKS = 3, 10
_MAX_RANKS_NAMED = 4


class Ended(NamedTuple):
    """The passes with collectives that a rank has finished over one kind of loader."""

    passes: int = 0
    total_batches: int = 0
    last_batches: int = 0
    last_collectives: int = 0


@dataclass(eq=False)
class Board:
    """What this rank tells the others about one kind of loader."""

    key: str
    ended: Ended = field(default_factory=Ended)
    loops: list["Loop"] = field(default_factory=list)
    posted: str = json.dumps([None, False])

    def post(self) -> None:
        has_ended = self.ended.passes and not any(loop.is_running() for loop in self.loops)
        text = json.dumps([self.ended if has_ended else None, any(loop.is_stuck for loop in self.loops)])
        if text != self.posted and dist.is_initialized():
            self.posted = text
            with contextlib.suppress(RuntimeError, ValueError):  # The store or the group has gone.
                torch_private.default_store().set(f"{self.key}/{dist.get_rank()}", text)

    def read(self) -> dict[int, Ended]:
        """Return the ranks that have ended, provided that all the rest are stuck. Otherwise one may just be slow."""
        store, keys = torch_private.default_store(), [f"{self.key}/{rank}" for rank in range(dist.get_world_size())]
        posts = [json.loads(text) for text in store.multi_get(keys)] if store.check(keys) else []
        if not all(ended or is_stuck for ended, is_stuck in posts):
            return {}
        return {rank: Ended(*ended) for rank, (ended, _) in enumerate(posts) if ended}


class Loop:
    """One pass over a loader, as the watcher sees it."""

    def __init__(self, iterator: Any, this: Pass, board: Board, lock: threading.RLock) -> None:
        self._iterator, self._pass, self._board, self._lock = weakref.ref(iterator), this, board, lock
        self._thread_id, self._collectives_at_start = threading.get_ident(), torch_private.collectives_started()
        self._before = board.ended
        self._collectives: int | None = None
        """How many collectives the pass ran, once it has ended."""
        self._progress, self._still_ticks = (0, 0), 0
        self.is_stuck = self._is_over = False

    def end(self) -> None:
        with self._lock:
            if self._collectives is not None or not dist.is_initialized():
                return
            self._collectives, self._is_over = torch_private.collectives_started() - self._collectives_at_start, False
            if self._collectives or not self._batches():
                (passes, total, *_), batches = self._board.ended, self._batches()
                self._board.ended = Ended(passes + 1, total + batches, batches, self._collectives)
            self._board.post()

    def is_running(self) -> bool:
        return self._pass.is_live and self._collectives is None

    def needs_watching(self) -> bool:
        """A loop that prefetches sees the end of its loader before its last step, so an ended pass may yet be stuck."""
        return self.is_running() or (self._pass.is_live and bool(self._collectives) and not self._is_over)

    def tick(self) -> None:
        progress = self._pass.epoch.batches, torch_private.collectives_started()
        self._progress, self._still_ticks = progress, (self._still_ticks + 1) * (progress == self._progress)
        self.is_stuck = (
            self._still_ticks == _STUCK_TICKS or (self.is_stuck and self._still_ticks > 0)
        ) and self._waits()

    def complaint(self) -> tuple[str, int] | None:
        """Return the warning and the loop's thread, if this rank waits for ranks that had fewer batches."""
        if not self.is_stuck or (self._still_ticks > _BACKOFF_TICKS and self._still_ticks % _BACKOFF_TICKS):
            return None
        batches, before = self._batches(), self._before
        short = {
            rank: theirs
            for rank, theirs in self._board.read().items()
            if theirs.passes > before.passes
            # A rank that went on to its next epochs has been answering this one's collectives from there.
            and (batches > theirs.last_batches or before.total_batches + batches > theirs.total_batches)
            and (
                self._collectives is None
                or theirs.passes > before.passes + 1
                or self._collectives > theirs.last_collectives
            )
        }
        return (_describe(short, batches, before), self._thread_id) if short else None

    def _batches(self) -> int:
        return (self._pass.prefetch and self._pass.prefetch.length()) or self._pass.epoch.batches

    def _waits(self) -> bool:
        """Return whether a collective is unfinished, and none that began after the last `next()` has been answered.

        If one has been, as under DDP's `join()`, the ranks know how to go on without a batch.
        """
        if (iterator := self._iterator()) is None:
            return False
        since = time.time() - (time.perf_counter() - iterator._returned_at)
        del iterator  # Only the loop's thread should finalise it.
        collectives = torch_private.recorded_collectives()
        is_in_loop = self._pass.prefetch and self._pass.prefetch.wants_more()
        self._is_over = not is_in_loop and any(is_done and began > since for began, is_done in collectives)
        return not self._is_over and not all(is_done for _, is_done in collectives)


class Watcher:
    """Owns the boards of one process group, and the thread that runs while any loop needs watching."""

    def __init__(self) -> None:
        self.pid, self._group = os.getpid(), weakref.ref(dist.group.WORLD)
        self._boards: dict[str, Board] = {}
        self._lock, self._exiting = threading.RLock(), threading.Event()
        self._thread: threading.Thread | None = None
        self._has_warned = False

    def watch(self, iterator: Any, this: Pass, key: str) -> Loop:
        with self._lock:
            board = self._boards.setdefault(key, Board(f"{key}/count"))
            loop = Loop(iterator, this, board, self._lock)
            board.loops = [*filter(Loop.needs_watching, board.loops), loop]
            board.post()
            if self._thread is None:
                with contextlib.suppress(RuntimeError):  # No thread can start.
                    (thread := threading.Thread(target=self._run, name="memsafe ranks", daemon=True)).start()
                    self._thread = thread
                    atexit.register(self._stop)
        return loop

    def _stop(self) -> None:
        """A thread that returns from torch's C++ while Python is shutting down aborts the process."""
        self._exiting.set()
        if self.pid == os.getpid() and (thread := self._thread):
            thread.join(TICK_SECONDS)

    def _run(self) -> None:
        while not self._exiting.wait(TICK_SECONDS):
            complaint = None
            with self._lock:
                with contextlib.suppress(RuntimeError, ValueError):  # The store or the group has gone.
                    complaint = self._tick()
                if dist.group.WORLD is not self._group() or not any(board.loops for board in self._boards.values()):
                    self._thread = None
                    atexit.unregister(self._stop)
                    return
            if complaint:
                self._has_warned = True
                notices.warn_in_thread(*complaint)

    def _tick(self) -> tuple[str, int] | None:
        complaint = None
        for board in self._boards.values() if dist.is_initialized() and dist.group.WORLD is self._group() else ():
            for loop in board.loops:
                loop.tick()
            board.loops = [*filter(Loop.needs_watching, board.loops)]
            board.post()
            for loop in () if self._has_warned else board.loops:
                complaint = complaint or loop.complaint()
        return complaint


_watchers: "weakref.WeakKeyDictionary[Any, Watcher]" = weakref.WeakKeyDictionary()


def watch(iterator: Any, this: Pass, key: str) -> Loop | None:
    """Start watching a pass. Return None in a process that only inherited the group."""
    if (watcher := _watchers.get(dist.group.WORLD)) is None:
        watcher = _watchers[dist.group.WORLD] = Watcher()
    return watcher.watch(iterator, this, key) if watcher.pid == os.getpid() else None


def _describe(short: dict[int, Ended], batches: int, before: Ended) -> str:
    named = [f"rank {rank} after {count(each.last_batches, 'batch', 'batches')}" for rank, each in short.items()]
    others = f", and {len(named) - _MAX_RANKS_NAMED} more" * (len(named) > _MAX_RANKS_NAMED)
    is_behind = before.passes and any(batches <= each.last_batches for each in short.values())
    own = f"had {before.last_batches} in its last epoch" if is_behind else f"has at least {batches}"
    return (
        f"the ranks have different numbers of batches, so rank {dist.get_rank()} is stuck in a collective. It {own}, "
        f"but the epoch ended on {', '.join(named[:_MAX_RANKS_NAMED])}{others}. Give every rank equally many, or pass "
        "even_ranks=True to end each epoch on all ranks together."
    )
