import copy
import multiprocessing
import os
import random
import signal
import sys

import pytest
import torch
from torch import nn
from torch.optim import SGD, AdamW

from memsafe import MemoryLimitError, MemsafeWarning, find_batch_size, tensor_budget
from memsafe._base.text import MIB
from memsafe._tools.estimate.finder import search
from memsafe._tools.estimate.fragmentation import Fragmentation
from tests.scripts import eventually, is_running, run_script, start_script
from tests.tools.estimate.helpers import Branching, labels_loss, mlp, needs_forked_probes, real_peak_bytes
from tests.warm import OPTIMIZERS


@pytest.mark.parametrize("seed", range(40))
def test_the_search_ends_on_a_size_that_ran_and_is_near_the_largest(seed):
    chance = random.Random(seed)
    fixed, each, error, room = chance.uniform(0, 300), 10 ** chance.uniform(-2, 2), chance.uniform(0.6, 2), 1000
    ran = []

    def measure(size):
        ran.append(size)
        return peak if (peak := fixed + error * each * size) <= room else None

    size = search(lambda size: fixed + each * size, measure, 900, room, 10**9)
    true_size = int((900 - fixed) / (error * each))
    assert size in ran and len(ran) <= 8
    assert int(0.75 * true_size) <= size <= true_size


@pytest.mark.parametrize("most", [1, 7, 100, 300, 480, 570, 700, 899])
def test_the_search_climbs_back_when_memory_runs_out_for_a_reason_that_no_peak_shows(most):
    assert (
        0.75 * most <= search(lambda size: size, lambda size: size if size <= most else None, 900, 1000, 10**9) <= most
    )


def test_the_search_extrapolates_past_the_room_that_a_probe_has():
    assert search(lambda size: 10 * size, lambda size: 12 * size if size <= 50 else None, 900, 500, 10**9) == 75


def test_the_search_extrapolates_from_the_most_fragmented_run_and_not_from_the_last():
    ratios = iter([1.8])
    assert search(lambda size: size, lambda size: size * next(ratios, 1.3), 900, 450, 10**9) == 500


def test_a_size_holds_for_another_run_whose_heap_fragments_differently():
    """Peaks of 1.3 to 1.8 times the estimate are what a small convolutional model has shown."""

    def size_found(seed):
        def run(size, heap_seed):
            return int(size * random.Random(f"{seed} {heap_seed}").triangular(1.3, 1.8))

        return search(lambda size: size, Fragmentation(lambda size: size, run).unlucky_peak_bytes, 900, 1000, 10**9)

    sizes = [size_found(seed) for seed in range(200)]
    assert max(sizes) * 1.8 <= 1000
    assert sum(1.5 * size * 1.45 > 1000 for size in sizes) >= 180


def test_a_peak_near_the_estimate_is_measured_once():
    peaks = iter([1020])
    assert Fragmentation(lambda size: 1000, lambda *_: next(peaks)).unlucky_peak_bytes(8) == 1030


def test_the_search_keeps_clear_of_a_size_that_ran_out_when_it_has_little_more_room():
    """While the optimizer's update is the peak, the estimate hardly grows, but the heap does."""
    size = search(lambda size: max(110, 60 + size // 30), lambda size: 175 if size < 1600 else None, 195, 176, 10**9)
    assert 800 < size < 1600


def test_the_search_does_not_extrapolate_past_a_size_that_ran_out_for_no_known_reason():
    assert search(lambda size: 10 * size, lambda size: 10 * size if size < 35 else None, 900, 500, 10**9) < 35


@pytest.mark.parametrize(("build", "fraction"), [(mlp, 0.9), (Branching, 0.5)])
def test_the_size_found_fills_the_fraction_of_a_stated_capacity(build, fraction):
    model, batch = build(), torch.randn(8, 32)
    size = find_batch_size(model, batch, optimizer=AdamW, loss=labels_loss(8), capacity="16MiB", fraction=fraction)
    peak_bytes = real_peak_bytes(model, torch.randn(size, 32), AdamW, labels_loss(size))
    assert 0.95 < peak_bytes / (fraction * 16 * MIB) <= 1


def test_real_steps_change_nothing_even_in_shared_memory():
    model = nn.Sequential(nn.Linear(32, 8), nn.BatchNorm1d(8), nn.Dropout()).share_memory()
    optimizer = AdamW(model.parameters())
    model(torch.randn(4, 32)).sum().backward()
    optimizer.step()

    def state():
        gradients = [each.grad for each in model.parameters()]
        return model.state_dict(), optimizer.state_dict()["state"], gradients, torch.get_rng_state()

    before = copy.deepcopy(state())
    assert find_batch_size(model, torch.ones(4, 32), optimizer=optimizer, max_batch_size=100) == 100
    torch.testing.assert_close(state(), before, rtol=0, atol=0)


class Killed(nn.Linear):
    """As by the OOM killer, in any other process and above 100 samples."""

    def __init__(self):
        super().__init__(4, 4)
        self.caller = os.getpid()

    def forward(self, x):
        if len(x) > 100 and os.getpid() != self.caller:
            os.kill(os.getpid(), signal.SIGKILL)
        return super().forward(x)


@pytest.mark.skipif(sys.platform != "linux", reason="each probe starts an interpreter, and Windows has no SIGKILL")
def test_a_probe_that_is_killed_only_lowers_the_size():
    assert 70 <= find_batch_size(Killed(), torch.ones(2, 4), optimizer=SGD, max_batch_size=400) <= 100


class Hungry(Killed):
    """Real steps take twice what the trace shows."""

    def forward(self, x):
        _ballast = torch.ones(len(x), 1024 if os.getpid() == self.caller else 2048)
        return nn.Linear.forward(self, x)


@needs_forked_probes
def test_a_stated_capacity_needs_no_margin_for_the_heap_and_no_repeats(caplog):
    caplog.set_level("INFO", "memsafe")
    size = find_batch_size(Hungry(), torch.ones(2, 4), capacity="8MiB", fraction=1)
    tried = [record.args[0] for record in caplog.records if record.msg.startswith("batch size")]
    assert 950 < size < 1024 and len(set(tried)) == len(tried) > 1


class RefusesForks(Killed):
    def forward(self, x):
        if multiprocessing.parent_process():
            raise RuntimeError("cannot be used in a forked process")
        return super().forward(x)


def test_a_model_that_refuses_a_fork_is_run_in_a_new_interpreter():
    assert find_batch_size(RefusesForks(), torch.ones(2, 4), max_batch_size=5, capacity="1GiB") == 5


def test_an_absent_gpu_gets_the_estimate_and_a_warning():
    arguments = {"optimizer": SGD, "device": "cuda:99", "capacity": "1GiB"}
    with pytest.warns(MemsafeWarning, match="no cuda:99 here"):
        size = find_batch_size(mlp(), torch.ones(2, 32), fraction=1, **arguments)
    assert size == tensor_budget(mlp(), torch.ones(2, 32), **arguments).max_batch_size > 1000


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"capacity": "10KiB"}, MemoryLimitError, "not even a batch of 1"),
        ({"fraction": 90}, ValueError, "at most 1"),
        ({"fraction": "90%"}, TypeError, "fraction"),
        ({"max_batch_size": -2}, ValueError, "at least 1"),
        ({"batch_dim": 2}, ValueError, "no tensor"),
        ({"loss": lambda output: output.view(70).sum()}, ValueError, "another batch size"),
    ],
)
def test_bad_input_is_named(arguments, error, words):
    with pytest.raises(error, match=words):
        find_batch_size(mlp(), torch.zeros(7, 32), optimizer=SGD, **arguments)


@pytest.mark.slow
def test_a_script_without_a_guard_works_where_processes_are_spawned(tmp_path):
    script = """
        import multiprocessing, torch, memsafe

        class Net(torch.nn.Linear):
            pass

        print("top")
        multiprocessing.set_start_method("spawn")
        model, labels = Net(4, 3, device="meta"), torch.zeros(2, dtype=torch.long)
        loss = lambda output: torch.nn.functional.cross_entropy(output, labels)
        optimizer = torch.optim.AdamW(model.parameters())
        print(memsafe.find_batch_size(model, torch.ones(2, 4), optimizer=optimizer, loss=loss, max_batch_size=50))
    """
    assert run_script(tmp_path, script, imported=OPTIMIZERS)[0].split() == ["top", "50"]


@needs_forked_probes
@pytest.mark.slow
def test_under_a_real_limit_the_size_trains_and_ctrl_c_leaves_no_probe(tmp_path):
    script = """
        import os, resource, time, psutil, torch, memsafe

        torch.set_num_threads(2)
        model, caller = torch.nn.Sequential(torch.nn.Linear(2, 4096), torch.nn.ReLU()), os.getpid()

        def trains(size):
            try:
                for _ in range(3):
                    model(torch.ones(size, 2)).sum().backward()
            except RuntimeError:
                return False
            return True

        def stuck(output):
            if os.getpid() != caller:
                print(os.getpid(), flush=True)
                time.sleep(100)
            return output.sum()

        assert trains(500)  # OpenMP's threads now exist, and will not survive a fork.
        memsafe.tensor_budget(model, torch.ones(2, 2), optimizer=torch.optim.SGD)
        resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + (150 << 20), -1))
        size = memsafe.find_batch_size(model, torch.ones(2, 2), optimizer=torch.optim.SGD, loss=torch.sum)
        print(trains(size), trains(size * 3 // 2), flush=True)
        memsafe.find_batch_size(model, torch.ones(2, 2), loss=stuck, max_batch_size=4)
    """
    with start_script(tmp_path, script) as process:
        try:
            assert process.stdout.readline().split() == ["True", "False"]
            probe = int(process.stdout.readline())
            process.send_signal(signal.SIGINT)
            assert "KeyboardInterrupt" in process.communicate(timeout=60)[1]
        finally:
            process.kill()
    assert eventually(lambda: not is_running(probe))
