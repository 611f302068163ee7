"""Two ranks seeded differently resume with the batches of an unbroken run, augmentations and later epochs included."""

import json
import pickletools
import zipfile
from collections import Counter

import pytest
import torch

from tests.launching import launch, needs, needs_torchrun
from tests.warm import FRAMEWORKS

pytestmark = [pytest.mark.slow, needs("lightning", "transformers", "accelerate", "datasets"), needs_torchrun]

CHECKED_BATCHES = 3
MAP_STYLE = {
    "lightning-workers": (4, 6),
    "lightning-persistent": (6,),
    "lightning-direct": (2, 4),
    "lightning-auto": (6,),
    "lightning-epoch-end": (4,),
    "lightning-installed": (4, 6),
    "trainer-auto": (6,),
    "trainer-workers": (4, 6),
    "trainer-persistent": (4, 6),
    "trainer-direct": (3, 6),
}
OTHERS = {
    "lightning-validated": (4, 6),
    "lightning-two-loaders": (3, 4),
    "lightning-limited": (3,),
    "lightning-stream": (4, 6),
    "lightning-direct-stream": (3,),
    "lightning-installed-stream": (6,),
    "trainer-stream": (3, 4, 6),
    "trainer-datasets": (6,),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    launch(
        folder := tmp_path_factory.mktemp("killed"),
        "-m",
        "tests.integrations.programs.killed_and_resumed",
        imported=FRAMEWORKS,
    )
    return folder


def seen(folder, case, run, rank, kind):
    notes = map(json.loads, (folder / case / f"{run}.{rank}.jsonl").read_text().splitlines())
    return [value for each, value in notes if each == kind]


def test_every_rank_goes_on_as_in_an_unbroken_run(folder):
    for case, steps in (MAP_STYLE | OTHERS).items():
        wholes = [seen(folder, case, "whole", rank, "batches") for rank in range(2)]
        assert wholes[0] != wholes[1]
        for rank, whole in enumerate(wholes):
            for step in steps:
                batches = step * (2 if case == "trainer-persistent" else 1)  # It accumulates gradients.
                assert seen(folder, case, step, rank, "batches") == whole[batches:] != [], (case, step, rank)
                # Lightning repeats the order of the shorter loader, and that gets its warning in any run.
                assert len(seen(folder, case, step, rank, "warnings")) <= (case == "lightning-two-loaders"), case


@pytest.mark.parametrize("case", ["lightning-workers", "trainer-workers"])
def test_the_kill_came_in_mid_epoch(folder, case):
    for rank in range(2):
        assert seen(folder, case, "killed", rank, "batches") == seen(folder, case, "whole", rank, "batches")[:6]


def test_of_the_skipped_samples_only_those_of_the_checks_are_read(folder):
    for case, steps in MAP_STYLE.items():
        for step, rank in ((step, rank) for step in steps for rank in range(2)):
            used = [row[0] for batch in seen(folder, case, step, rank, "batches") for row in batch]
            reads, batch_size = (
                Counter(seen(folder, case, step, rank, "reads")),
                len(seen(folder, case, step, rank, "batches")[0]),
            )
            assert reads >= Counter(used) and reads.total() - len(used) <= CHECKED_BATCHES * batch_size, (
                case,
                step,
                rank,
            )


@pytest.mark.parametrize(
    "path", ["lightning-workers/killed/step=6.ckpt", "trainer-workers/killed/checkpoint-6/loader_state_1.pth"]
)
def test_a_checkpoint_names_no_class_of_ours(folder, path):
    assert torch.load(folder / path, weights_only=True)
    with zipfile.ZipFile(folder / path) as archive:
        [pickled] = [archive.read(name) for name in archive.namelist() if name.endswith("data.pkl")]
    names = {argument for code, argument, _ in pickletools.genops(pickled) if code.name == "GLOBAL"}
    assert names and all(name.startswith(("torch", "collections")) for name in names)


def test_a_checkpoint_from_under_install_resumes_without_it(folder):
    assert len(seen(folder, "lightning-installed", 11, 0, "batches")) == 1


def test_under_install_a_state_that_is_not_plain_stays_out_of_the_checkpoint(folder):
    assert "weights_only" in seen(folder, "lightning-installed-odd", "whole", 0, "warnings")[0]
    assert seen(folder, "lightning-installed-odd", 2, 0, "batches")


def test_a_save_on_rank_0_alone_is_written_with_a_warning(folder):
    [warning] = seen(folder, "lightning-error", "whole", 0, "warnings")
    assert "ranks [1]" in warning
    assert torch.load(folder / "lightning-error/whole/on_exception.ckpt", weights_only=True)["global_step"] == 2


@pytest.mark.parametrize("step", [2, 3])
def test_without_one_ranks_file_the_trainer_skips_by_itself_on_all(folder, step):
    [warning] = seen(folder, "trainer-missing", step, 1, "warnings")
    assert "loader_state_1.pth: it is missing" in warning
    for rank in range(2):
        whole, resumed = (
            [[row[:2] for row in batch] for batch in seen(folder, "trainer-missing", run, rank, "batches")]
            for run in ("whole", step)
        )
        assert resumed == whole[step:]
