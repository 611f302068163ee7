"""Scripts that know nothing of memsafe finish under `memsafe run`, on two ranks, whatever their data does."""

import re
from collections import Counter

import pytest

from tests.integrations.unedited.faulty import CORRUPT, LENGTH
from tests.launching import launch_for_both_streams, needs, needs_torchrun
from tests.scripts import ROOT, free_port

SCRIPTS = ROOT / "tests/integrations/unedited"
RUN = ["-m", "memsafe", "run", "--on-error", "replace", "--sample-timeout", "2"]
pytestmark = [pytest.mark.slow, needs_torchrun]


@pytest.fixture(autouse=True)
def ranks_meet_on_loopback(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")


def assert_survives(folder, *program):
    _, errors = launch_for_both_streams(folder, *RUN, *program)
    batches = [line.split() for rank in range(2) for line in (folder / f"seen{rank}.txt").read_text().splitlines()]
    seen = Counter(int(index) for batch in batches for index in batch)
    assert [len(batch) for batch in batches] == [4] * 16
    assert set(seen) == set(range(LENGTH)) - {CORRUPT} and min(seen.values()) == 2
    assert (folder / "hung").exists() and (folder / "killed").exists()
    summaries = re.findall(r"memsafe, rank (\d): Faulty \(32 samples, batches of 4\): 8 batches.* (\d+) worker", errors)
    assert sorted(rank for rank, _ in summaries) == ["0", "1"] and errors.count("memsafe, ") == 2, errors
    assert sum(int(replaced) for _, replaced in summaries) >= 2
    assert "  recovered: " in errors and f"  bad: index {CORRUPT}: OSError: image file is truncated" in errors


@needs("lightning")
def test_lightning_outlasts_a_corrupt_sample_a_hung_read_and_a_killed_worker(tmp_path):
    assert_survives(tmp_path, SCRIPTS / "on_lightning.py")


@needs("accelerate", "transformers")
def test_the_trainer_outlasts_them_under_accelerate_launch(tmp_path):
    port = free_port()
    # With `--cpu` it would need MPI to start a second rank. The script uses no GPU.
    ranks = ["--multi_gpu", "--num_processes=2", "--main_process_ip=127.0.0.1", f"--main_process_port={port}"]
    assert_survives(tmp_path, "accelerate", "launch", *ranks, SCRIPTS / "on_trainer.py")
