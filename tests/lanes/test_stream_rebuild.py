"""A new runner, given any state of a stream's lane, goes on exactly or raises."""

import itertools
import multiprocessing
import os
import pickle
import queue
import random
import socket

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

from memsafe._inspection import randomness
from memsafe._inspection.dataset_contents import holds_live_source
from memsafe._lanes import collation
from memsafe._lanes.jobs import LaneRequest
from memsafe._lanes.runner import LaneRunner
from memsafe._lanes.spec import WorkerSpec
from memsafe._lanes.state import LaneState
from memsafe._lanes.streams.rebuild import StreamDivergedError
from memsafe._torch import torch_private
from tests import streams
from tests.oracle import freeze


@pytest.fixture(autouse=True)
def as_in_a_worker():
    with randomness.preserved():
        yield
    torch_private.swap_worker_info(None)


class Lane:
    """What the engine does for one lane."""

    def __init__(self, make, batch_size=2, **callbacks):
        self.make, self.batch_size, self.callbacks = make, batch_size, callbacks
        self.state, self.epoch, self.replayed = LaneState(), 0, 0
        self.restart()

    def restart(self):
        self.dataset, self.is_new = self.make(), True
        spec = WorkerSpec.of(DataLoader(self.dataset, self.batch_size, num_workers=2), 7)
        self.runner = LaneRunner(spec, collation.stack_privately, on_replayed=self.count_replayed, **self.callbacks)

    def count_replayed(self):
        self.replayed += 1

    def next_epoch(self):
        self.state, self.epoch = self.state.for_next_epoch(), self.epoch + 1

    def fetch(self):
        state = pickle.loads(pickle.dumps(self.state)) if self.is_new else None
        request = LaneRequest(1, self.batch_size and [None] * self.batch_size, state, None, self.epoch, None, None)
        self.runner.ready(request)
        self.is_new = False
        try:
            return freeze(self.runner.make(request))
        except (StopIteration, ZeroDivisionError) as error:
            return type(error)
        finally:
            self.changes = self.runner.changes()
            self.state = self.state.updated(self.changes)

    def take(self, batches):
        return [self.fetch() for _ in range(batches)]


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("make", [*streams.REPEATABLE, streams.Raises])
def test_restarts_anywhere_in_whole_and_abandoned_epochs_change_no_batch(make, seed):
    rng = random.Random(seed)
    batch_size, limits = rng.choice([None, 2, 9]), [rng.choice([2, 99, 99]) for _ in range(4)]

    def run(restart_chance):
        lane, got = Lane(make, batch_size), []
        for limit in limits:
            for _ in range(limit):
                if rng.random() < restart_chance:
                    lane.restart()
                got.append(lane.fetch())
                if got[-1] is StopIteration:
                    break
            lane.next_epoch()
        return got

    assert run(0.3) == run(0)


def test_a_seek_reads_only_a_few_rows_again():
    lane = Lane(streams.Seeks)
    lane.take(9)
    lane.restart()
    lane.fetch()
    assert lane.state.can_seek and lane.replayed == 4 and lane.dataset.reads == 10 and not lane.state.notice


def test_a_state_that_proves_lossy_is_not_tried_again():
    lane = Lane(streams.Lossy)
    lane.take(7)
    assert lane.state.can_seek
    lane.restart()
    lane.fetch()
    assert not lane.state.can_seek
    lane.restart()
    lane.replayed = 0
    lane.fetch()
    assert lane.replayed == 8


@pytest.mark.parametrize(
    ("make", "replayed"), [(streams.Plain, 0), (streams.CountsStarts, 1), (streams.CountsEnds, 13)]
)
def test_an_epoch_starts_with_as_much_of_the_last_as_changed_the_dataset(make, replayed):
    lane = Lane(make)
    lane.take(13)
    assert not lane.state.can_seek
    lane.next_epoch()
    lane.restart()
    lane.fetch()
    assert lane.replayed == replayed


class Queued(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows.get, None)


def filled_queue():
    rows = queue.Queue()
    for row in range(50):
        rows.put(row)
    return rows


def test_a_queue_is_read_for_one_row_and_no_further():
    rows = filled_queue()
    lane = Lane(lambda: Queued(rows))
    lane.take(5)
    lane.restart()
    with pytest.raises(StreamDivergedError, match="first row differs"):
        lane.fetch()
    assert rows.qsize() == 39 and lane.runner.changes() is None


@pytest.mark.parametrize("repeatable", [True, False])
def test_a_death_in_the_very_first_batch_is_checked(repeatable):
    rows, sent = filled_queue(), []
    lane = Lane(streams.Plain if repeatable else lambda: Queued(rows), on_first_row=sent.append)
    expected = lane.take(2)
    [change] = sent
    lane.state = LaneState().updated(change)
    lane.restart()
    if repeatable:
        assert lane.take(2) == expected
    else:
        with pytest.raises(StreamDivergedError, match="first row differs"):
            lane.fetch()


class Numbers(IterableDataset):
    def __init__(self, wrong=None):
        self.wrong = wrong

    def __iter__(self):
        return (-1 if row == self.wrong else row for row in itertools.count())


@pytest.mark.parametrize(("wrong", "read"), [(1, 2), (127, 128), (128, 130), (700, 704), (1000, 1001)])
def test_a_replay_stops_at_the_first_digest_that_differs(wrong, read):
    lane = Lane(Numbers, None)
    lane.take(1001)
    lane.make = lambda: Numbers(wrong)
    lane.restart()
    with pytest.raises(StreamDivergedError, match=f"batch {read}"):
        lane.fetch()
    assert lane.replayed == read


def test_a_state_and_its_changes_stay_small():
    lane = Lane(Numbers, None)
    lane.take(10)
    early_bytes = len(pickle.dumps(lane.state))
    for epoch in range(100):
        lane.next_epoch()
        lane.take(1 + epoch % 2)
    lane.take(3000)
    assert len(pickle.dumps(lane.changes)) < 200 and len(pickle.dumps(lane.state)) < 2 * early_bytes


def test_queues_pipes_and_sockets_are_seen():
    readable, writable = os.pipe()
    with open(readable, "rb") as pipe, open(writable, "wb"), socket.socket() as plug, open(__file__) as file:
        for source in (queue.Queue(), multiprocessing.SimpleQueue(), multiprocessing.Pipe()[0], pipe, plug):
            assert holds_live_source(Queued({"parts": [source]}))
        assert not holds_live_source(Queued([file, torch.ones(3), "text"]))
