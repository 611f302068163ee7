"""A stream's worker is rebuilt with no row repeated or lost, or else the loop is told."""

import functools
import json
import multiprocessing
import os
import signal
import sys

import pytest
from torch.utils.data import DataLoader as Stock
from torch.utils.data import IterableDataset

from memsafe import DataLoader, MemoryLimitError
from tests import streams
from tests.checkpoint.test_resume_streams import read_lines
from tests.datasets import die
from tests.mishaps import UNFORKED, Faults, Faulty, assert_undisturbed, hang, leak
from tests.oracle import assert_same, needs_fork
from tests.scripts import start_script

pytestmark = pytest.mark.filterwarnings("ignore::memsafe.MemsafeWarning")


class Seeking(streams.Seeks):
    def __init__(self, faults):
        self.faults = faults

    def make(self, row):
        self.faults((self.epoch, *divmod(row, 100)))
        return super().make(row)


def plain(faults):
    return Faulty(streams.Plain(), faults)


@needs_fork
@pytest.mark.parametrize(
    "kind", [streams.Plain, streams.CountsStarts, streams.CountsEnds, streams.HoldsGenerator, Seeking]
)
def test_kills_at_the_first_a_middle_and_the_last_row_of_each_epoch_change_nothing(kind, tmp_path):
    places = [(epoch, lane, row) for epoch in range(3) for lane, row in ((0, 0), (1, 9), (0, streams.ROWS - 1))]
    make = kind if kind is Seeking else lambda faults: Faulty(kind(), faults)
    faults = Faults(dict.fromkeys(places, die), tmp_path)
    loader, texts = assert_undisturbed(make, faults, 4, num_workers=2, epochs=3, persistent_workers=True)
    assert loader.stats().restarts == len(places) and sum("redo its batches" in text for text in texts) == 1


@needs_fork
@pytest.mark.parametrize("kind", [streams.HoldsGenerator, streams.Seeks, streams.Lossy, streams.SetsUpInIter])
def test_idle_workers_that_are_killed_go_on_from_their_place(kind):
    def program(loader_class):
        loader = loader_class(kind(), 4, num_workers=2, persistent_workers=True)
        for epoch in range(3):
            for step, batch in enumerate(loader):
                yield batch
                if loader_class is not Stock and step == (3, 11, 0)[epoch]:
                    for worker in multiprocessing.active_children():
                        worker.kill()

    assert assert_same(program)[0].stats().restarts >= 4


@pytest.mark.parametrize(("method", "make"), [*zip(UNFORKED, [plain, Seeking], strict=False)])
def test_a_stream_recovers_without_fork(method, make, tmp_path):
    faults = Faults({(0, 0, 17): die}, tmp_path)
    loader, _ = assert_undisturbed(make, faults, 4, num_workers=1, multiprocessing_context=method)
    assert loader.stats().restarts == 1


@needs_fork
@pytest.mark.parametrize("make", [plain, Seeking])
def test_sample_timeout_rebuilds_a_hung_stream(make, tmp_path):
    faults, options = Faults({(0, 0, 0): hang, (1, 1, 17): hang}, tmp_path), {"persistent_workers": True}
    loader, [text] = assert_undisturbed(
        make, faults, 4, num_workers=2, epochs=2, extra={"sample_timeout": 0.6}, **options
    )
    assert "of the stream took more than sample_timeout" in text and loader.stats().restarts == 2


class Connecting(IterableDataset):
    """`__iter__` is no generator, so its work is done before any row is asked for."""

    def __init__(self, faults):
        self.faults = faults

    def __iter__(self):
        self.faults("connect")
        return (self.faults(row) or row for row in range(12))


@needs_fork
def test_sample_timeout_covers_the_opening_of_a_stream(tmp_path):
    loader, _ = assert_undisturbed(
        Connecting, Faults({"connect": hang}, tmp_path), 4, num_workers=1, extra={"sample_timeout": 0.5}
    )
    assert loader.stats().restarts == 1


LEAKS = Faults({(0, lane, row): functools.partial(leak, 4) for lane in range(2) for row in range(streams.ROWS)})


@needs_fork
def test_a_leaking_stream_that_can_seek_is_restarted_within_its_budget(still_heap):
    loader, _ = assert_undisturbed(Seeking, LEAKS, 1, num_workers=2, extra={"memory_budget": "140MiB"})
    assert loader.stats().restarts >= 2


@needs_fork
def test_a_leaking_stream_that_cannot_seek_is_refused_with_the_fix(still_heap):
    with pytest.raises(MemoryLimitError, match="state_dict"):
        list(DataLoader(plain(LEAKS), 1, num_workers=2, memory_budget="140MiB"))


@needs_fork
@pytest.mark.parametrize("row", [1, 17])
def test_a_stream_that_cannot_be_repeated_raises_and_keeps_raising(row, tmp_path):
    batches = iter(DataLoader(Faulty(streams.Unseeded(), Faults({(0, 0, row): die}, tmp_path)), 4, num_workers=1))
    for _ in range(2):
        with pytest.raises(RuntimeError, match="does not give the same rows"):
            list(batches)


class Fed(IterableDataset):
    def __init__(self, take, faults):
        self.take, self.faults = take, faults

    def __iter__(self):
        while (row := self.take()) is not None:
            self.faults(row)
            yield row


class FedWithState(Fed):
    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass


@needs_fork
@pytest.mark.parametrize("kind", [Fed, FedWithState])
@pytest.mark.parametrize(("source", "row"), [("queue", 0), ("queue", 2), ("queue", 17), ("files", 1), ("files", 17)])
def test_rows_that_can_be_read_only_once_are_never_lost_in_silence(row, source, kind, tmp_path):
    queue, inbox = multiprocessing.SimpleQueue(), tmp_path / "inbox"
    inbox.mkdir()
    for number in range(40):
        queue.put(number)
        (inbox / str(number)).touch()
    for _ in range(8):
        queue.put(None)

    def take_file():
        if (number := min(map(int, os.listdir(inbox)), default=None)) is not None:
            (inbox / str(number)).unlink()
        return number

    dataset, got = kind(queue.get if source == "queue" else take_file, Faults({row: die}, tmp_path)), []
    with pytest.raises(RuntimeError, match=r"same rows|is lost"):
        for batch in DataLoader(dataset, 4, num_workers=1):
            got += batch.tolist()
    assert got == [*range(row - row % 4)]


@needs_fork
def test_a_death_before_any_row_could_be_compared_is_pointed_out(tmp_path):
    _, [text] = assert_undisturbed(plain, Faults({(0, 0, 0): die}, tmp_path), 4, num_workers=1)
    assert "may be lost" in text


def hugging_face(folder, shuffled):
    datasets = pytest.importorskip("datasets")
    files = [folder / f"{number}.jsonl" for number in range(4)]
    for number, file in enumerate(files):
        file.write_text("".join(json.dumps({"id": 50 * number + row}) + "\n" for row in range(50)))
    data = datasets.IterableDataset.from_generator(read_lines, gen_kwargs={"paths": list(map(str, files))})
    return data.shuffle(seed=1, buffer_size=30) if shuffled else data


def web_dataset(folder, shuffled):
    webdataset = pytest.importorskip("webdataset")
    for number in range(4):
        with webdataset.TarWriter(f"{number}.tar") as writer:
            for row in range(50 * number, 50 * number + 50):
                writer.write({"__key__": str(row), "cls": row})
    data = webdataset.WebDataset("{0..3}.tar", shardshuffle=4 * shuffled or False, detshuffle=True, seed=1)
    return (data.compose(webdataset.detshuffle(20, seed=1)) if shuffled else data).decode().to_tuple("cls")


@needs_fork
@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.parametrize("make", [hugging_face, web_dataset])
def test_hugging_face_and_webdataset_recover_in_every_epoch(make, shuffled, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def program(loader_class):
        dataset = make(tmp_path, shuffled)
        loader = loader_class(dataset, 10, num_workers=2, persistent_workers=True)
        for epoch in range(3):
            if make is hugging_face:
                dataset.set_epoch(epoch)
            for step, batch in enumerate(loader):
                yield batch
                if loader_class is not Stock and step in (1, 9, 19):
                    multiprocessing.active_children()[0].kill()

    assert assert_same(program)[0].stats().restarts >= 3


PREEMPTED = """
    import os, random, signal, sys, time, torch, memsafe

    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            rng = random.Random()
            return ((row, rng.random()) for row in range(400))

    def handle_sigterm():
        signal.signal(signal.SIGTERM, lambda *_: asked.append(1))

    def job(is_early):
        loader, rows = memsafe.DataLoader(Stream(), None, num_workers=1, multiprocessing_context=sys.argv[1]), []
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if is_early:
            handle_sigterm()
        for step, (row, _) in enumerate(loader):
            rows.append(row)
            if step == 10:
                handle_sigterm()
                os.killpg(0, signal.SIGTERM)
                time.sleep(0.7)
            if step == 99:
                break
        print(rows == [*range(100)], bool(loader.state_dict()), len(asked))

    if __name__ == "__main__":
        asked = []
        for when in sys.argv[2:]:
            job(when == "early")
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs process groups")
def test_a_job_that_handles_sigterm_gets_its_next_batches_and_saves(start_method, tmp_path):
    """The stream cannot be repeated, so the workers must live."""
    whens = ["late", "early"] if start_method == "fork" else ["late"]
    with start_script(tmp_path, PREEMPTED, start_method, *whens, start_new_session=True) as job:
        output, errors = job.communicate(timeout=200)
    assert output.splitlines() == [f"True True {number + 1}" for number in range(len(whens))], errors
    assert job.returncode == 0


@needs_fork
def test_sigterm_for_one_worker_ends_it_if_the_program_does_not_handle_it(tmp_path):
    def terminate():
        os.kill(os.getpid(), signal.SIGTERM)
        hang()

    _, [text] = assert_undisturbed(plain, Faults({(0, 1, 9): terminate}, tmp_path), 4, num_workers=2)
    assert "SIGTERM" in text
