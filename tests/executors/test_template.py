"""A worker that starts late is as the first ones were, and the loop is not forked to get it."""

import contextlib
import multiprocessing
import os
import signal
import socket
import threading
import time
import warnings

import psutil
import pytest
from torch.utils.data import DataLoader as Stock
from torch.utils.data import Dataset

from memsafe import DataLoader, MemoryLimitError
from memsafe._executors.local import launcher
from memsafe._executors.local.template import Template
from tests.conftest import templates
from tests.datasets import Leaky, Rows, die
from tests.mishaps import Faults, Samples, needs_linux
from tests.oracle import assert_same, needs_fork
from tests.scripts import eventually, is_running, start_script

pytestmark = pytest.mark.filterwarnings("ignore::memsafe.MemsafeWarning")


def kill_workers():
    for worker in multiprocessing.active_children():
        worker.kill()


class Scaled(Dataset):
    scale = 1

    def __len__(self):
        return 24

    def __getitem__(self, index):
        return index * self.scale


def test_a_late_worker_sees_the_dataset_as_it_was_at_iter(start_method):
    dataset = Scaled()
    loader = DataLoader(dataset, None, num_workers=1, multiprocessing_context=start_method)
    batches = iter(loader)
    dataset.scale = -1
    got = [next(batches)]
    kill_workers()
    assert [*got, *batches] == [*range(24)] and loader.stats().restarts == 1


@needs_fork
def test_the_loop_is_not_forked_in_the_middle_of_an_epoch(tmp_path, monkeypatch):
    batches = iter(loader := DataLoader(Samples(24, Faults({0: die, 9: die, 20: die}, tmp_path)), num_workers=2))
    monkeypatch.setattr(os, "fork", lambda: pytest.fail("the loop was forked"))
    assert len(list(batches)) == 24 and loader.stats().restarts == 3


@needs_fork
def test_a_late_worker_inherits_no_lock_that_was_taken_since(tmp_path):
    def read(index):
        with lock:
            return faults(index) or index

    lock, faults = threading.Lock(), Faults({9: die}, tmp_path)
    batches = iter(DataLoader(Rows(12, read), None, num_workers=1, timeout=20))
    with lock:
        assert list(batches) == [*range(12)]


@needs_fork
def test_locks_and_manager_proxies_work_in_late_workers(tmp_path):
    def read(index):
        faults(index)
        with lock, count.get_lock():
            readers[index] = os.getpid()
            count.value += 1
        return index

    lock, count, faults = multiprocessing.Lock(), multiprocessing.Value("i"), Faults({4: die, 8: die}, tmp_path)
    with multiprocessing.Manager() as manager:
        readers = manager.dict()
        readers[-1] = os.getpid()  # This opens a connection, which a worker must not share.
        for _ in DataLoader(Rows(12, read), None, num_workers=1):
            assert readers[-1] == os.getpid()
        assert len(set(readers.values())) == 4 and count.value == 12 + 2  # Each late worker checks one batch.


@needs_fork
def test_recovery_goes_on_while_the_loop_is_in_its_step(tmp_path):
    read = Faults({2: die}, tmp_path)
    dataset = Rows(8, lambda index: read(index) or (tmp_path / f"made {index}").touch() or index)
    batches = iter(DataLoader(dataset, None, num_workers=1, prefetch_factor=2))
    assert next(batches) == 0
    assert eventually((tmp_path / "made 2").exists)
    assert list(batches) == [*range(1, 8)]


@needs_linux
@pytest.mark.parametrize("number", ["SIGKILL", "SIGSTOP"])
@pytest.mark.parametrize("has_late_workers", [False, True])
def test_the_templates_death_is_survived(has_late_workers, number):
    def program(loader_class):
        for step, batch in enumerate(loader_class(Samples(60, Faults()), 2, True, num_workers=2)):
            yield batch
            if loader_class is not Stock and step in ((2, 18) if has_late_workers else (18,)):
                kill_workers()
            if loader_class is not Stock and step == 10:
                [template] = templates()
                os.kill(template, getattr(signal, number))

    assert_same(program)


@needs_fork
@pytest.mark.parametrize("template_dies", [False, True])
def test_sockets_are_kept_open_while_they_are_on_their_way_to_the_template(template_dies, tmp_path, monkeypatch):
    def receive_late(*arguments):
        time.sleep(0.1)
        message = receive(*arguments)
        (tmp_path / "received").touch()
        return os._exit(0) if template_dies else message

    receive = socket.recv_fds
    monkeypatch.setattr(socket, "recv_fds", receive_late)
    with contextlib.closing(Template(lambda connection, _: connection.send(b"hello"))) as template:
        ours, theirs = socket.socketpair()
        with ours:
            with theirs:
                (process := template.process(theirs, 0)).start()
            assert (tmp_path / "received").exists()
            assert ours.recv(5) == (b"" if template_dies else b"hello")
        process.join()
        assert process.exitcode == (-signal.SIGKILL if template_dies else 0)
        process.close()


ORPHANS = """
    import os, memsafe
    from tests.datasets import die
    from tests.mishaps import Faults, hang_holding_the_gil

    class Stuck:
        faults = Faults({0: die}, os.path.dirname(__file__))

        def __len__(self):
            return 100

        def __getitem__(self, index):
            self.faults(index)
            if index > 1:
                print(flush=True)
                hang_holding_the_gil()
            return index

    list(memsafe.DataLoader(Stuck(), None, num_workers=2))
"""


@needs_linux
def test_a_killed_parent_leaves_neither_the_template_nor_a_late_worker_that_holds_the_gil(tmp_path):
    with start_script(tmp_path, ORPHANS) as parent:
        parent.stdout.readline(), parent.stdout.readline()
        tree = psutil.Process(parent.pid).children(recursive=True)
        parent.kill()
    assert len(tree) == 3 and eventually(lambda: not any(is_running(each.pid) for each in tree))


@needs_linux
@pytest.mark.parametrize("exact", [False, True])
def test_ending_the_template_for_its_memory_kills_no_worker_unasked(exact, monkeypatch, still_heap):
    """Under a budget the second worker starts late, so it is the template's child and would die with it."""
    monkeypatch.setattr(launcher, "_TEMPLATE_READING_SECONDS", 0)
    loader = DataLoader(Leaky(200), 4, num_workers=2, exact=exact, memory_budget="80MiB")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with pytest.raises(MemoryLimitError, match="exact=True") if exact else contextlib.nullcontext():
            assert len(list(loader)) == 50
    assert not [each for each in caught if "killed" in str(each.message)]
