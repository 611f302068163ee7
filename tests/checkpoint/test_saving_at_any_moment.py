"""A state describes the batches that the loop has got, whatever else was going on when it was saved."""

import itertools
import os
import sys

import pytest
import torch

from memsafe import DataLoader
from tests import streams
from tests.oracle import freeze, needs_fork

pytestmark = pytest.mark.filterwarnings("ignore::memsafe.MemsafeWarning")
WORKERS = [0, pytest.param(2, marks=needs_fork)]


@pytest.mark.parametrize("workers", WORKERS)
@pytest.mark.parametrize("saved_at", [0, 2, 6])
@pytest.mark.parametrize("peeked_at", [0, 2])
def test_a_peek_does_not_spoil_the_state(workers, peeked_at, saved_at):
    def make():
        return DataLoader(range(100), 10, shuffle=True, num_workers=workers)

    loader, seen = make(), []
    for step, batch in enumerate(loader):
        seen.append(batch.tolist())
        if step == peeked_at:
            next(iter(loader))
        if step == saved_at:
            state = loader.state_dict()
    (again := make()).load_state_dict(state)
    assert [batch.tolist() for batch in again] == seen[saved_at + 1 :]


def shuffled(workers, **options):
    generator = torch.Generator().manual_seed(3)
    return DataLoader(range(12), 4, True, num_workers=workers, generator=generator, **options)


LOADERS = {
    "generator": shuffled,
    "persistent": lambda workers: shuffled(workers, persistent_workers=bool(workers)),
    "plain stream": lambda workers: DataLoader(streams.CountsStarts(), 12 * (workers or 1), num_workers=workers),
    "seekable stream": lambda workers: DataLoader(Counts(), 12 * (workers or 1), num_workers=workers),
}


class Counts(streams.Seeks):
    def make(self, row):
        return row, self.epoch


@pytest.mark.skipif(
    not hasattr(torch._C._dynamo.eval_frame, "get_eval_frame_callback"),
    reason="on this torch, `next` returns through Dynamo's wrapper, where a handler finds the batch delivered",
)
@pytest.mark.parametrize("workers", WORKERS)
@pytest.mark.parametrize("kind", LOADERS)
def test_a_state_saved_wherever_a_signal_handler_could_run_resumes_at_the_next_batch(kind, workers):
    """Python runs handlers as functions start and as calls return. So does a profiler, and it misses none."""
    workers = min(workers, 2 if kind in ("persistent", "seekable stream") else 1)  # Each state starts them anew.
    loader, got, states = LOADERS[kind](workers), [], {}
    owner = os.getpid()

    def save(frame, event, _):
        is_last_return = event == "return" and frame.f_code.co_name == "__next__" and frame.f_back is this
        if os.getpid() != owner:
            sys.setprofile(None)
        elif event != "c_call" and frame is not this and not is_last_return:
            place = len(got), frame.f_code, frame.f_lineno, event
            # Only these modules move the position, so a few of the other places are enough.
            moves = frame.f_globals.get("__name__", "").startswith(("memsafe._loader", "memsafe._sampling.schedule"))
            if place not in places and (moves or len(places) % 25 == 0):
                state = loader.state_dict()
                states.setdefault((len(got), repr(freeze(state))), (state, f"{frame.f_code} line {frame.f_lineno}"))
            places.add(place)

    this, places = sys._getframe(), set()
    sys.setprofile(save)
    try:
        for _ in range(2):
            for batch in loader:
                got.append(batch)
    finally:
        sys.setprofile(None)
    got = [*map(freeze, itertools.chain(got, loader, loader))]
    assert len(states) > 4
    for (had, _), (state, where) in states.items():
        (again := LOADERS[kind](workers)).load_state_dict(state)
        rest = itertools.islice(itertools.chain.from_iterable(itertools.repeat(again, 3)), len(got) // 4 + 1)
        assert [*map(freeze, rest)] == got[had : had + len(got) // 4 + 1], f"after {had} batches, at {where}"
