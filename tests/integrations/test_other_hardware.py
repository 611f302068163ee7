"""Frameworks resume with other ranks, batches or workers, and Accelerate's checkpoints hold the loader."""

import itertools
import json

import pytest

from tests.launching import launch, needs, needs_torchrun
from tests.warm import FRAMEWORKS

pytestmark = [pytest.mark.slow, needs("lightning", "transformers", "accelerate"), needs_torchrun]
EPOCH = list(range(48))


@pytest.fixture(scope="module")
def runs_of(tmp_path_factory):
    """For a case: each of its runs, as a list of what each rank noted."""
    launch(
        folder := tmp_path_factory.mktemp("hardware"),
        "-m",
        "tests.integrations.programs.on_other_hardware",
        imported=FRAMEWORKS,
    )

    def read(case):
        runs = itertools.groupby(sorted((folder / case).glob("*.json")), lambda path: path.name[0])
        return [[json.loads(path.read_text()) for path in paths] for _, paths in runs]

    return read


def rows(runs):
    """The rows that were trained on, without those after a checkpoint. All ranks must have equally many batches."""
    steps = (step for run in runs for step in zip(*(rank["kept"] for rank in run), strict=True))
    return [int(row[0]) for step in steps for batch in step for row in batch]


def said(run):
    return " ".join(run[0]["warnings"])


@pytest.mark.parametrize(
    "case",
    [
        *map(" ".join, itertools.product(["lightning", "trainer"], ["2-3", "2-1-2", "2-3 late", "2-1 at the end"])),
        *("trainer 2-1 by steps", "trainer grouped", "trainer dispatched", "accelerate 2-3-1", "accelerate 2-1"),
    ],
)
def test_each_sample_arrives_once_in_each_epoch(runs_of, case):
    seen = rows(runs := runs_of(case))
    assert len(runs) > 1 and [sorted(seen[:48]), sorted(seen[48:])] == [EPOCH, EPOCH]


@pytest.mark.parametrize("case", ["lightning stream", "trainer stream"])
def test_a_stream_that_cannot_be_shared_out_starts_its_epoch_again_and_says_so(runs_of, case):
    _, resumed = runs_of(case)
    assert rows([resumed]) == 2 * EPOCH and "are repeated, and none is lost" in said(resumed)


@pytest.mark.parametrize("case", ["lightning unseeded", "trainer unseeded"])
def test_a_stream_with_a_length_and_other_rows_completes_and_says_that_rows_are_lost(runs_of, case):
    _, resumed = runs_of(case)
    assert [len(rank["kept"]) for rank in resumed] == [6, 6] and "last rows are lost" in said(resumed)


def test_a_trainer_with_other_data_goes_on_and_says_that_samples_may_be_lost(runs_of):
    _, resumed = runs_of("trainer other data")
    assert len(resumed[0]["kept"]) == 7 and "length was 48 and is 96" in said(resumed)
    assert "lost or repeated" in said(resumed)


@pytest.mark.parametrize("case", ["", " skipping", " skipping to the end", " stream"])
def test_load_state_gives_the_batches_of_an_unbroken_run(runs_of, case):
    whole, resumed = runs_of(f"accelerate{case}")
    assert [rank["kept"] for rank in resumed] == [rank["later"] for rank in whole] != [[], []]
    assert case == " stream" or not said(resumed)


def test_a_loop_that_skips_by_hand_after_load_state_is_warned(runs_of):
    assert "skip_first_batches" in said(runs_of("accelerate by hand")[1])


def test_even_ranks_reaches_lightning_which_counts_batches_by_itself(runs_of):
    [run] = runs_of("lightning uneven")
    assert [len(rank["kept"]) for rank in run] == [6, 6] and not said(run)
