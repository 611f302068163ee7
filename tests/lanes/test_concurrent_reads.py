"""The oracle is the same calls made one by one, which is what a stock worker does."""

import contextlib
import copy
import functools
import http.server
import io
import itertools
import pickle
import random
import subprocess
import sys
import tempfile
import threading
import time
import traceback
import warnings
from random import gauss, getrandbits, uniform
from random import random as unit

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from numpy.random import rand
from numpy.random import seed as numpy_seed
from torch import manual_seed

from memsafe._inspection import randomness
from memsafe._inspection.dataset_generators import DatasetGenerators
from memsafe._lanes.concurrent_reads import ConcurrentReads, DrawOrderError, hooks, scheduler
from memsafe._lanes.concurrent_reads.width import WidthTuner
from tests import datasets
from tests.oracle import HAS_FORK, assert_same_epochs, freeze, global_state, noise, seed_all

MODULE_RNG = np.random.default_rng(0)
HIDDEN = iter(random.random, None)  # Nothing can see what it calls.
HIDDEN_TORCH = iter(functools.partial(torch.default_generator.manual_seed, 99), None)


class Rows:
    def __init__(self, fetch):
        self.fetch = fetch

    def __getitem__(self, index):
        return self.fetch(index)


@contextlib.contextmanager
def submitted(dataset, count, width=8, **options):
    dataset = dataset if hasattr(dataset, "__getitem__") else Rows(dataset)
    with contextlib.closing(ConcurrentReads(dataset, width, **options)) as reads:
        yield reads, [reads.submit(functools.partial(dataset.__getitem__, index)) for index in range(count)]


def assert_as_in_series(make_dataset, count, width=8):
    seed_all()
    dataset = make_dataset()
    expected = freeze([dataset[index] for index in range(count)]), global_state()
    seed_all()
    with submitted(make_dataset(), count, width) as (_, handles):
        samples = [handle.result() for handle in handles]
    assert (freeze(samples), global_state()) == expected


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


def forked():
    with torch.random.fork_rng(devices=[]):
        return torch.rand(2)


def by_default(draw=random.random, *, bits=random.getrandbits):
    return draw(), bits(9)


def shuffled(shuffle):
    shuffle(items := list(range(6)))
    return items


def scripted_noise(x):
    return x + torch.rand(2)


class Counter(random.Random):
    count = 0

    def random(self):
        self.count += 1
        return self.count / 1000


DRAWS = [
    lambda _: noise(),
    lambda _: (random.random(), random.randint(0, 99), random.choices("abcdef", k=2)),
    lambda _: unit(),
    lambda _: uniform(0, 1),
    lambda _: gauss(0, 1),
    lambda _: getrandbits(20),
    lambda _: by_default(),
    lambda _: shuffled(random.shuffle),
    lambda _: random.seed(5),
    lambda _: hash(random.getstate()[1]),
    lambda _: random.setstate(random.Random(3).getstate()),
    lambda _: rand(2),
    lambda _: np.random.randn(),
    lambda _: np.random.choice(9, 3, replace=False),
    lambda _: shuffled(np.random.shuffle),
    lambda _: np.random.mtrand._rand.beta(1, 2),  # As SciPy draws.
    lambda _: numpy_seed(6),
    lambda _: np.random.get_state()[2],
    lambda _: MODULE_RNG.random(),
    lambda _: torch.randn(3),
    lambda _: torch.randperm(5),
    lambda _: torch.empty(2).uniform_(),
    lambda _: torch.ones(4).multinomial(2),
    lambda _: F.dropout(torch.ones(8)),
    lambda _: F.gumbel_softmax(torch.ones(3)),
    lambda _: F.fractional_max_pool2d(torch.arange(49.0).view(1, 7, 7), 2, output_size=3),
    lambda _: torch.svd_lowrank(torch.eye(3), 1)[0],
    lambda _: torch.nn.Linear(2, 2).weight.detach(),
    lambda _: torch.nn.init.trunc_normal_(torch.empty(2)),
    lambda _: torch.nn.init.orthogonal_(torch.empty(2, 2)),
    lambda _: torch.distributions.Beta(1.0, 2.0).sample(),
    lambda _: torch.distributions.Gamma(1.0, 2.0).sample(),
    lambda _: torch.distributions.Normal(0.0, 1.0).rsample(),
    lambda _: torch.ops.aten.rand.default([2]),
    lambda _: manual_seed(7).initial_seed(),
    lambda _: torch.initial_seed(),
    lambda _: torch.get_rng_state().sum(),
    lambda _: forked(),
    lambda self: self.python.random(),
    lambda self: self.python.gauss(0, 1),
    lambda self: self.python.seed(8),
    lambda self: self.bound(),
    lambda self: self.partial(),
    lambda self: self.of_class(),
    lambda self: self.generator.integers(99, size=2),
    lambda self: self.legacy.randn(),
    lambda self: torch.rand(2, generator=self.torch),
    lambda self: torch.poisson(torch.ones(3), self.torch),
    lambda self: self.lazy.random(),
    lambda self: self.torch.manual_seed(9).initial_seed(),
    lambda self: self.generator.spawn(1)[0].random(),
    lambda self: self.generator.bit_generator.random_raw(),
    lambda self: self.generator.bit_generator.advance(3).random_raw(),
    lambda self: np.random.default_rng(self.seeds.spawn(1)[0]).random(),
    lambda self: np.random.Generator(self.bits).random(),
    lambda self: self.counter.uniform(0, 9),
    # These look at the state before they draw.
    lambda self: (copy.deepcopy(self.generator).random(), self.generator.random()),
    lambda self: (copy.deepcopy(self.legacy).randn(), self.legacy.randn()),
    lambda self: (copy.copy(self.python).random(), self.python.random()),
    lambda self: (pickle.loads(pickle.dumps(self.generator)).random(), self.generator.random()),
    lambda self: (str(self.generator.bit_generator.state), self.generator.random()),
    lambda self: (self.bits.jumped().random_raw(), self.bits.random_raw()),
    lambda self: (self.legacy.get_state()[2], self.legacy.rand()),
    lambda self: (self.torch.get_state(), torch.rand(2, generator=self.torch)),
    lambda self: (self.get_torch_state(), torch.rand(2, generator=self.torch)),
    lambda _: (torch.default_generator.get_state(), torch.rand(2)),
    lambda _: np.random.set_state(np.random.RandomState(5).get_state()),
    # No walk finds these.
    lambda self: next(self.unreachable)[0].random(),
    lambda self: next(self.unreachable)[1].gauss(0, 1),
    lambda self: next(self.unreachable)[2].randn(),
]


class Mixed:
    """Each sample is a list of steps: a time to sleep, or a draw."""

    of_class = random.random

    def __init__(self, steps):
        MODULE_RNG.bit_generator.state = np.random.PCG64(0).state
        self.steps, self.lazy = steps, None
        self.python, self.torch = random.Random(1), torch.Generator().manual_seed(2)
        self.generator, self.legacy = np.random.default_rng(3), np.random.RandomState(4)
        self.bound, self.partial = self.python.random, functools.partial(random.getrandbits, 30)
        self.seeds, self.bits = np.random.SeedSequence(5), np.random.Philox(6)
        self.get_torch_state, self.counter = self.torch.get_state, Counter()
        self.unreachable = itertools.repeat((np.random.default_rng(7), random.Random(8), np.random.RandomState(9)))

    def __getitem__(self, index):
        self.lazy = self.lazy or random.Random(9)
        return [time.sleep(step) if isinstance(step, float) else DRAWS[step](self) for step in self.steps[index]]


@pytest.mark.parametrize("number", range(len(DRAWS)))
def test_each_kind_of_draw_waits_for_its_turn(number):
    steps = [[0.002 * (4 - index), number, 0] for index in range(5)]  # The last to be asked for is the first to draw.
    assert_as_in_series(lambda: Mixed(steps), len(steps))


@pytest.mark.parametrize("seed", range(12))
def test_any_mix_of_sleeps_and_draws_at_any_width_gives_the_serial_bits(seed):
    chance = random.Random(seed)
    steps = [
        [chance.choice([chance.random() / 500, chance.randrange(len(DRAWS))]) for _ in range(chance.randrange(5))]
        for _ in range(48)
    ]
    seed_all(seed)
    dataset, expected = Mixed(steps), []
    for batch in range(12):
        if seed % 2:
            randomness.seed_batch(seed, batch)
        expected.append(freeze(([dataset[4 * batch + row] for row in range(4)], noise(), randomness.capture())))
    seed_all(seed)
    with submitted(Mixed(steps), 48, chance.randint(2, 20), auto=seed % 6 == 0) as (reads, handles):
        for batch in range(12):
            if seed % 2:
                with reads.reseeding():
                    randomness.seed_batch(seed, batch)
            samples = [handle.result() for handle in handles[4 * batch : 4 * batch + 4]]
            with reads.drawing():
                collated = noise()
            assert freeze((samples, collated, randomness.capture())) == expected[batch]
            reads.check()
            reads.width = chance.randint(1, 20)


def test_every_operator_that_torch_calls_random_is_known():
    names = {name.removeprefix("aten::") for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::")}
    random_names = set()
    for packet, _, overload in (name.partition(".") for name in names):
        if torch.Tag.nondeterministic_seeded in getattr(getattr(torch.ops.aten, packet), overload or "default").tags:
            random_names.add(packet)
    assert "rand" in random_names
    assert {name for name in random_names if not hooks.is_torch_draw(name)} <= {"_nested_tensor_softmax_with_shape"}
    assert not any(map(hooks.is_torch_draw, ["normalize", "stack", "from_numpy", "to", "interpolate", "decode_image"]))


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
def test_torchscript_waits_for_its_turn():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        scripted = torch.jit.script(scripted_noise)
    assert_as_in_series(lambda: Rows(lambda index: (time.sleep(0.002 * (5 - index)), scripted(torch.ones(2)))), 5)


def test_seeding_waits_for_its_turn_when_a_library_has_wrapped_it(monkeypatch):
    """As importing `torch._dynamo` does."""
    original = torch.manual_seed
    monkeypatch.setattr(torch, "manual_seed", lambda seed: original(seed))

    def fetch(index):
        time.sleep(0.002 * (5 - index))
        torch.manual_seed(index)
        return torch.rand(2)

    assert_as_in_series(lambda: Rows(fetch), 5)


def test_closing_takes_the_hooks_away():
    def hooked():
        in_classes = (
            random.Random.random,
            torch.Generator.manual_seed,
            np.random.RandomState.seed,
            np.random.PCG64.state,
        )
        return *in_classes, random.random, unit, np.random.get_state, by_default.__defaults__, Mixed.of_class

    before = hooked()
    with submitted(Mixed([[1]] * 2), 2) as (_, handles):
        handles[0].result()
        assert all(old != new for old, new in zip(before, hooked(), strict=True))
    assert hooked() == before


def test_exactly_width_samples_run_at_once():
    together, running, counts = threading.Barrier(6), set(), []

    def fetch(index):
        running.add(index)
        counts.append(len(running))
        if index:
            together.wait(30)
        running.remove(index)
        return index

    with submitted(fetch, 19, 6) as (_, handles):
        assert [handle.result() for handle in handles] == list(range(19))
    assert max(counts) == 6


@pytest.mark.parametrize(
    "use",
    [
        lambda index: np.random.default_rng(index).random(),
        lambda index: np.random.RandomState(index).rand(),
        lambda index: random.Random(index).random(),
        lambda _: tempfile.NamedTemporaryFile().close(),
    ],
)
def test_a_generator_that_samples_do_not_share_makes_none_wait(use):
    together = threading.Barrier(4)
    with submitted(lambda index: (use(index), index and together.wait(30)), 5) as (_, handles):
        for handle in handles:
            handle.result()


@pytest.mark.parametrize("allowed", [0, 1, 2, 4])
def test_it_goes_on_with_the_threads_that_start(monkeypatch, allowed):
    start, left = threading.Thread.start, iter(range(allowed))

    def limited(thread):
        if next(left, None) is None:
            raise RuntimeError("can't start new thread")
        start(thread)

    monkeypatch.setattr(threading.Thread, "start", limited)
    assert_as_in_series(lambda: Mixed([[0.001, 0]] * 12), 12)


def test_an_error_comes_in_its_turn_with_its_traceback():
    def damaged(index):
        drawn = random.random()
        if index == 3:
            raise OSError("truncated")
        return drawn

    seed_all()
    expected = [random.random() for _ in range(7)]
    seed_all()
    with submitted(damaged, 6) as (reads, handles):
        assert [handle.result() for handle in handles[:3]] == expected[:3]
        with pytest.raises(OSError, match="truncated") as raised:
            handles[3].result()
        assert "in damaged" in "".join(traceback.format_exception(raised.value))
        with reads.drawing():
            assert damaged(0) == expected[4]
        assert [handle.result() for handle in handles[4:]] == expected[5:]


def test_results_out_of_order_are_refused():
    with submitted(lambda index: index, 2) as (_, handles), pytest.raises(RuntimeError, match="order of submission"):
        handles[1].result()


def on_another_thread():
    thread = threading.Thread(target=np.random.rand)
    thread.start()
    thread.join()


UNSEEN = {
    "Python": lambda: next(HIDDEN),
    "torch": lambda: next(HIDDEN_TORCH),
    "NumPy": on_another_thread,
}


@pytest.mark.parametrize("library", UNSEEN)
@pytest.mark.parametrize("moment", ["between draws", "in collation", "before reseeding", "after the batch"])
def test_a_later_samples_unseen_draw_is_noticed_before_the_batch_is_used(library, moment):
    go, drawn = threading.Event(), threading.Event()

    def let_it_draw(now):
        if now == moment:
            go.set()
            assert drawn.wait(30)

    def fetch(index):
        if index == 5:
            assert go.wait(30)
            UNSEEN[library]()
            drawn.set()
        noise()
        if index == 1:
            let_it_draw("between draws")
        noise()

    seed_all()
    with submitted(fetch, 6) as (reads, handles), pytest.raises(DrawOrderError, match=library):
        handles[0].result(), handles[1].result()
        with reads.drawing():
            let_it_draw("in collation")
            noise()
        let_it_draw("before reseeding")
        with reads.reseeding():
            randomness.seed_batch(0, 1)
        let_it_draw("after the batch")
        reads.check()


@pytest.mark.parametrize(
    "use",
    [
        lambda self, index: setattr(self, "numpy", np.random.default_rng(index)),
        lambda self, index: index == 3 and setattr(self, "late", random.Random(0)),
        lambda self, index: next(self.seeding),
    ],
)
def test_a_held_generator_that_cannot_take_turns_is_named(use):
    dataset = Rows(lambda index: use(dataset, index))
    dataset.numpy, dataset.late, dataset.torch = np.random.default_rng(0), None, torch.Generator()
    dataset.seeding = map(dataset.torch.manual_seed, range(6))
    with submitted(dataset, 6) as (_, handles), pytest.raises(DrawOrderError, match=r"`dataset\.(numpy|late|torch)`"):
        for handle in handles:
            handle.result()


def test_hooks_do_not_change_the_state_that_is_saved_for_held_generators():
    dataset = Rows(abs)
    dataset.draw, dataset.numpy = random.Random(1).random, np.random.RandomState(2)
    dataset.numpy.randn()
    expected = DatasetGenerators(dataset).state()
    with submitted(dataset, 2) as (_, handles):
        handles[0].result()
        assert DatasetGenerators(dataset).state() == expected


def test_after_an_unseen_draw_cancel_leaves_nothing_that_could_draw():
    started, finished = [], []

    def fetch(index):
        started.append(index)
        time.sleep(0.05 * (index > 1))
        if index:
            next(HIDDEN)
        finished.append(index)

    with submitted(fetch, 6) as (reads, handles):
        handles[0].result()
        with pytest.raises(DrawOrderError):
            handles[1].result()
        reads.cancel()
        assert sorted(started) == sorted(finished) and reads.useful_width == 1


def test_cancelled_samples_never_draw():
    release, arrived, ended = threading.Event(), [], []

    def fetch(index):
        arrived.append(index)
        try:
            if index in (4, 5):
                assert release.wait(30)
            for _ in range(3):
                with contextlib.suppress(BaseException):
                    return noise()
            return None
        finally:
            ended.append(index)

    with submitted(fetch, 20, 4) as (reads, handles):
        handles[0].result(), handles[1].result()
        wait_until(lambda: len(arrived) == 6)
        state = global_state()
        reads.cancel()
        release.set()
        wait_until(lambda: len(ended) == 6)
        assert global_state() == state and len(arrived) == 6
        with reads.reseeding():
            seed_all()
        again = [reads.submit(noise) for _ in range(5)]
        samples = [handle.result() for handle in again]
    seed_all()
    assert freeze(samples) == freeze([noise() for _ in range(5)])


def test_a_loop_that_catches_everything_is_stopped_by_cancel():
    """In a process of its own, as the thread never ends."""
    script = """
import contextlib, random, threading
from memsafe._lanes.concurrent_reads import ConcurrentReads, scheduler

tries, arrived = [], threading.Event()

def stubborn():
    arrived.set()
    while True:
        tries.append(0)
        with contextlib.suppress(BaseException):
            return random.random()

reads = ConcurrentReads(None, 2)
reads.submit(int).result()
reads.submit(stubborn)
arrived.wait()
state = random.getstate()
reads.close()
while len(tries) <= scheduler._MAX_INTERRUPTIONS:
    pass
reads.close()
assert len(tries) == scheduler._MAX_INTERRUPTIONS + 1 and random.getstate() == state
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=100)


def test_a_draw_inside_a_lock_is_reported_and_never_hangs(monkeypatch):
    monkeypatch.setattr(scheduler, "_STALL_SECONDS", 0.02)
    lock = threading.Lock()

    def fetch(index):
        time.sleep(0.01 * (index % 2))
        with lock:
            return random.random()

    seed_all()
    expected = [random.random() for _ in range(400)]
    seed_all()
    with submitted(fetch, 400, 2) as (_, handles), pytest.raises(DrawOrderError, match=r"reads.py:\d+ .* a lock"):
        for handle, value in zip(handles, expected, strict=True):
            assert handle.result() == value


def test_a_slow_read_is_not_taken_for_a_deadlock(monkeypatch):
    monkeypatch.setattr(scheduler, "_STALL_SECONDS", 0.02)
    assert_as_in_series(lambda: Mixed([[0.3 * (index == 2), 0] for index in range(8)]), 8)


@pytest.mark.parametrize("is_early", [True, False])
def test_a_draw_before_the_read_is_named(is_early):
    lines = set()

    def fetch(index):
        time.sleep(0 if is_early else 0.02)
        lines.add((uniform(0, 1), f"{__file__}:{sys._getframe().f_lineno}")[1])
        time.sleep(0.02 if is_early else 0)

    with submitted(fetch, 20) as (reads, handles):
        for handle in handles:
            handle.result()
        assert reads.early_draw == (lines.pop() if is_early else None)


@pytest.mark.parametrize(
    "mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu"), lambda: np.errstate(divide="raise")]
)
def test_threads_compute_in_the_main_threads_modes(mode):
    def fetch(_):
        product = torch.ones(2, 2, requires_grad=True) @ torch.ones(2, 2)
        return product.dtype, product.requires_grad, product.is_inference(), torch.get_num_threads(), np.geterr()

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with mode():
            assert_as_in_series(lambda: Rows(fetch), 4)
    finally:
        torch.set_num_threads(threads)


def tuned_widths(read_seconds, cpu_seconds, samples, limit=256):
    """Simulates reads whose time depends on the sample's number and the width."""
    tuner, now, widths = WidthTuner(0, 0), 0, []
    for number in range(samples):
        seconds = max(read_seconds(number, tuner.width), tuner.width * cpu_seconds)
        now += seconds / tuner.width
        widths.append(tuner.width)
        if tuner.note(tuner.width, seconds, now):
            tuner.decide(limit, now, (number + 1) * cpu_seconds)
    return widths


@pytest.mark.parametrize(
    ("read_seconds", "cpu_seconds", "limit", "least", "most"),
    [
        pytest.param(lambda _, width: 0.05, 1e-4, 256, 256, 256, id="latency"),
        pytest.param(lambda _, width: 0.05, 1e-4, 20, 20, 20, id="little memory"),
        pytest.param(lambda _, width: 0.05, 0.005, 256, 8, 16, id="latency and decoding"),
        pytest.param(lambda _, width: 0.01 * max(1, width / 6), 1e-4, 256, 6, 8, id="a server with six threads"),
        pytest.param(lambda _, width: 0.01 * width, 1e-4, 256, 1, 1, id="one disk head"),
        pytest.param(lambda _, width: 0.006 * width, 0.002, 256, 1, 1, id="a busy machine"),
    ],
)
def test_auto_settles_soon_at_a_useful_width(read_seconds, cpu_seconds, limit, least, most):
    assert all(least <= width <= most for width in tuned_widths(read_seconds, cpu_seconds, 1000, limit)[200:])


def test_auto_never_widens_for_computation():
    assert set(tuned_widths(lambda *_: 0.002, 0.002, 5000)) == {1}


def test_auto_follows_a_change_of_storage():
    widths = tuned_widths(lambda number, _: 0.02 if 500 < number < 2000 else 0.001, 0.001, 20_000)
    assert widths[400] == widths[-1] == 1 and widths[1900] >= 16


def test_auto_widens_when_samples_become_cheaper_but_not_for_one_burst_of_them():
    def width_after(cpu_seconds_by_trial):
        tuner, cpu_now = WidthTuner(0, 0), 0
        tuner.start_wide(0.005, 1e-4, 128, 0, 0)
        for now, cpu_seconds in enumerate(cpu_seconds_by_trial, 1):
            for _ in range(200):
                tuner.note(tuner.width, 0.005, now)
            tuner.decide(128, now, cpu_now := cpu_now + 200 * cpu_seconds)
        return tuner.width

    assert width_after([1e-3, 1.2e-4, 1.2e-4, 5e-5, 1.9e-4, 1.2e-4]) == 64
    assert width_after([1e-3, 5e-5, 5e-5, 5e-5]) == 128


def test_auto_asks_to_be_bypassed_for_quick_samples_and_looks_again_later():
    tuner = WidthTuner(0, 0)
    assert [tuner.note(1, 1e-5, 0.1) for _ in range(4)][-1]
    tuner.decide(64, 0.1, 4e-5)
    assert tuner.paused_until > 0.5 and not tuner.note(1, 1e-5, 0.5)
    assert tuner.note(1, 1e-5, 9)
    tuner.decide(64, 9, 9)
    assert [tuner.note(1, 0.1, 9.4) for _ in range(4)][-1]
    tuner.decide(64, 9.4, 9.001)
    assert tuner.width == 8 and not tuner.paused_until


def test_auto_widens_for_real_waits():
    with submitted(lambda _: time.sleep(0.02), 40, 32, auto=True) as (reads, handles):
        assert max((handle.result(), reads.useful_width)[1] for handle in handles) >= 8


@pytest.fixture
def server():
    """Serves arrays slowly, and counts the requests that it has at once."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            waiting.add(self)
            counts.append(len(waiting))
            time.sleep(0.02)
            waiting.remove(self)
            np.save(body := io.BytesIO(), np.random.default_rng(int(self.path[1:])).integers(256, size=(3, 24, 24)))
            self.send_response(200)
            self.end_headers()
            self.wfile.write(body.getvalue())

        def log_message(self, *_):
            pass

    class Server(http.server.ThreadingHTTPServer):
        request_queue_size = 64

    waiting, counts = set(), []
    with Server(("127.0.0.1", 0), Handler) as listening:
        threading.Thread(target=listening.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{listening.server_port}", counts
        listening.shutdown()


def by_hand():
    def augment(image):
        top = np.random.randint(8)
        image = image[:, top : top + 16].float()
        return (image.flip(2) if random.random() < 0.5 else image) + torch.randn(3, 16, 24)

    return augment


def by_torchvision(module):
    transforms = pytest.importorskip(module, exc_type=ImportError)
    crop, flip = transforms.RandomResizedCrop(16), transforms.RandomHorizontalFlip()
    either = transforms.RandomChoice([transforms.ColorJitter(0.4, 0.4, 0.4, 0.1), transforms.GaussianBlur(3)])
    return transforms.Compose([crop, flip, either, transforms.RandAugment(), transforms.RandomErasing()])


@pytest.mark.parametrize("library", [None, "torchvision.transforms", "torchvision.transforms.v2"])
def test_reads_over_http_overlap_and_augment_as_in_series(server, library):
    requests = pytest.importorskip("requests")
    (url, counts), augment = server, by_torchvision(library) if library else by_hand()

    def fetch(index):
        with requests.Session() as session:
            session.trust_env = False  # No proxy.
            content = session.get(f"{url}/{index}", timeout=30).content
        return augment(torch.from_numpy(np.load(io.BytesIO(content))).to(torch.uint8))

    assert_as_in_series(lambda: Rows(fetch), 24)
    assert max(counts) > 1
    if HAS_FORK:  # Stock cannot send a closure to a spawned worker.
        assert_same_epochs(datasets.Rows(24, fetch), 4, True, num_workers=2, extra={"fetch_concurrency": 8})
