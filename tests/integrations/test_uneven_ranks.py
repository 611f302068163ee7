"""Ranks with different numbers of batches: the warning, the silence where it does no harm, and `even_ranks`."""

import json
import threading

import pytest
import torch

import memsafe
from tests.launching import launch, needs_torchrun
from tests.warm import OPTIMIZERS

pytestmark = [pytest.mark.slow, needs_torchrun]
needs_recorder = pytest.mark.skipif(
    not hasattr(torch._C._distributed_c10d, "_dump_fr_trace_json"), reason="this torch has no flight recorder for gloo"
)


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    """For each case, what each rank's loop returned and what it was warned of."""
    launch(
        folder := tmp_path_factory.mktemp("uneven"),
        "-m",
        "tests.integrations.programs.uneven_ranks",
        imported=OPTIMIZERS,
    )
    ranks = [json.loads((folder / f"rank{rank}.json").read_text()) for rank in range(3)]
    return {name: [each[name] for each in ranks] for name in ranks[0]}


@needs_recorder
@pytest.mark.parametrize(
    ("case", "own"),
    [
        ("hang_on_stream", "has at least 4"),
        ("hang_after_several_epochs", "had 5 in its last epoch"),
        ("hang_behind_a_prefetcher", "has at least 4"),
        ("hang_under_install_after_a_loader_on_one_rank", "has at least 4"),
    ],
)
def test_a_stuck_rank_is_told_the_counts_and_the_fix(outcomes, case, own):
    [first], short, [last] = (said for _, said in outcomes[case])
    assert not short and "rank 0 is stuck" in first and "rank 2 is stuck" in last
    assert own in first and "rank 1 after 3 batches" in first and "even_ranks=True" in first


@pytest.mark.parametrize("case", ["loader_on_one_rank", "validation", "join", "flag", "cycle"])
def test_uneven_counts_that_do_no_harm_get_no_warning(outcomes, case):
    assert [said for _, said in outcomes[f"harmless_{case}"]] == [[]] * 3


def test_even_ranks_ends_each_epoch_together_and_adds_no_collective(outcomes):
    assert outcomes["even_with_each_kind_of_worker"] == [[[[3, 3]] * 6, []]] * 3


def test_even_ranks_needs_no_collective_and_copes_with_an_empty_rank(outcomes):
    assert outcomes["even_with_no_collective"] == [[[3, 0, 4], []]] * 3


def test_even_ranks_leaves_a_loader_that_one_rank_uses_whole(outcomes):
    counts, said = zip(*outcomes["even_under_install_with_a_loader_on_one_rank"], strict=True)
    assert counts == ([7, 3],) * 3 and "goes on alone" in said[0][0] and not said[1]


def test_with_no_process_group_nothing_starts():
    before = threading.enumerate()
    assert [threading.enumerate() for _ in memsafe.DataLoader(range(2), even_ranks=True)] == [before] * 2
