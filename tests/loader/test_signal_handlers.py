"""An exception from the program's signal handler costs neither a worker nor a batch."""

import contextlib
import faulthandler
import itertools
import os
import random
import signal
import sys
import tempfile
import time

import pytest

from memsafe import DataLoader
from memsafe._system.signals import DeferredHandlers
from tests.datasets import Rows, first_time
from tests.mishaps import said
from tests.oracle import needs_fork

pytestmark = needs_fork


class Counting:
    seen = 0

    def __len__(self):
        return 120

    def __getitem__(self, index):
        self.seen += 1
        time.sleep(0.002 * (index % 10 == 0))
        return index, self.seen, os.getpid(), id(signal.getsignal(signal.SIGUSR1))


class Alarm(Exception):
    pass


@contextlib.contextmanager
def handling(handler, number=None):
    usual = signal.signal(number := number or signal.SIGUSR1, handler)
    try:
        yield
    finally:
        sys.setprofile(None)
        signal.signal(number, usual)


@pytest.mark.parametrize("error", [Alarm, KeyboardInterrupt])
@pytest.mark.parametrize("seed", range(4))
def test_a_handler_may_raise_anywhere_in_next(seed, error):
    rng, owner, got, raised = random.Random(seed), os.getpid(), [], []

    def ring(*_):
        raise error

    def signal_at_random(frame, event, _):
        is_in_engine = frame.f_globals.get("__name__", "").startswith("memsafe.") and frame.f_code.co_name != "__next__"
        if os.getpid() == owner and is_in_engine and event in ("call", "c_return") and rng.random() < 0.01:
            sys.setprofile(None)
            signal.raise_signal(signal.SIGUSR1)

    with handling(ring), said() as texts:
        batches = iter(loader := DataLoader(Counting(), None, num_workers=2, persistent_workers=True))
        while len(got) < 120:
            try:
                sys.setprofile(signal_at_random)
                batch = next(batches)
                sys.setprofile(None)
                got.append(batch)
            except error:
                raised.append(len(got))
        assert signal.getsignal(signal.SIGUSR1) is ring
        batches._shutdown_workers()
    assert [each[:2] for each in got] == [[index, index // 2 + 1] for index in range(120)]
    assert len({each[2] for each in got}) == 2 and {each[3] for each in got} == {id(ring)}
    assert len(raised) > 20 and not texts and loader.stats().restarts == 0


def test_every_handler_is_back_wherever_a_signal_came_while_they_were_exchanged():
    numbers, countdown = (signal.SIGUSR1, signal.SIGUSR2), 0

    def ring(*_):
        raise Alarm

    def signal_once(frame, event, _):
        nonlocal countdown
        countdown -= frame.f_globals["__name__"] == DeferredHandlers.__module__ and event in ("call", "c_return")
        if not countdown:
            sys.setprofile(None)
            signal.raise_signal(signal.SIGUSR1)

    with handling(ring, numbers[0]), handling(ring, numbers[1]):
        for point in itertools.count(1):
            handlers, countdown = DeferredHandlers(), point
            with contextlib.suppress(Alarm):
                sys.setprofile(signal_once)
                handlers.begin()
                handlers.end()
                sys.setprofile(None)
                break
            assert [*map(signal.getsignal, numbers)] == [ring, ring], point
    assert point > 20 and countdown > 0  # The loop ended because the points ran out, and no signal was lost.


class Slow(Counting):
    def __getitem__(self, index):
        if index == 1:
            time.sleep(0.1)
            os.kill(os.getppid(), signal.SIGUSR1)
            time.sleep(0.3)
        return super().__getitem__(index)


def test_persistent_workers_outlast_a_handler_that_raises_while_the_last_epoch_is_finished():
    def ring(*_):
        signal.signal(signal.SIGUSR1, signal.SIG_IGN)
        raise Alarm

    with handling(ring):
        loader = DataLoader(Slow(), None, num_workers=1, persistent_workers=True)
        with pytest.raises(Alarm):
            pid = next(iter(loader))[2]
            iter(loader)
        assert next(iter(loader))[:3] == [0, 4, pid]
        loader._iterator._shutdown_workers()


def test_a_native_handler_in_front_of_pythons_stays(tmp_path):
    calls = []
    with handling(lambda *_: calls.append(1)), open(tmp_path / "dump", "w+") as file:
        faulthandler.register(signal.SIGUSR1, file, chain=True)
        try:
            list(DataLoader(range(4), num_workers=1))
            signal.raise_signal(signal.SIGUSR1)
        finally:
            faulthandler.unregister(signal.SIGUSR1)
    assert calls == [1] and "most recent call first" in (tmp_path / "dump").read_text()


def test_a_sampler_may_chain_a_handler_onto_the_one_that_it_finds():
    def indices():
        yield from range(3)
        found = signal.getsignal(signal.SIGUSR1)
        signal.signal(signal.SIGUSR1, lambda *arguments: (calls.append("new"), found(*arguments)))
        yield 3

    calls = []
    with handling(lambda *_: calls.append("old")):
        assert len(list(DataLoader(range(4), sampler=indices(), num_workers=1))) == 4
        signal.raise_signal(signal.SIGUSR1)
    assert calls == ["new", "old"]


def test_persistent_workers_that_ctrl_c_ended_are_replaced_with_a_warning():
    def interrupt(index):
        if index == 1 and first_time(folder, "interrupt"):
            time.sleep(0.2)
            os.kill(owner, signal.SIGINT)
            time.sleep(5)
        return index

    with tempfile.TemporaryDirectory() as folder, said() as texts:
        owner, loader = os.getpid(), DataLoader(Rows(3, interrupt), None, num_workers=1, persistent_workers=True)
        with pytest.raises(KeyboardInterrupt):
            list(loader)
        assert list(loader) == [0, 1, 2]
    assert len(texts) == 1 and "the workers ended with KeyboardInterrupt" in texts[0]
