"""The short examples, run as their docstrings say."""

import json
import re
import sys

import pytest

from tests.launching import launch, needs, needs_torchrun, two_ranks
from tests.scripts import ROOT
from tests.warm import FRAMEWORKS, TORCH

EXAMPLES = ROOT / "examples"
pytestmark = pytest.mark.slow


@needs("lightning")
def test_lightning_resumes_to_the_same_weights(tmp_path):
    assert launch(tmp_path, EXAMPLES / "train_lightning.py", imported=FRAMEWORKS).endswith("at step 10 of 32: True\n")


@needs("accelerate", "transformers", "datasets")
def test_the_trainer_learns_from_batches_that_the_engine_made(tmp_path):
    output = launch(tmp_path, EXAMPLES / "train_hugging_face.py", imported=FRAMEWORKS)
    assert re.search(r"^batches +32$", output, re.MULTILINE)
    assert float(re.search(r"'train_loss': '?([\d.]+)", output)[1]) < 0.6


@needs_torchrun
def test_two_ranks_learn_the_slope(tmp_path):
    assert "slope 3.0, learnt by 2 ranks" in launch(tmp_path, *two_ranks(), EXAMPLES / "train_ddp.py", imported=TORCH)


@pytest.mark.parametrize("flags", [["--watchdog"], *([[]] if sys.platform == "linux" else [])], ids=str)
def test_stock_dies_where_memsafe_finishes(tmp_path, flags):
    stock, safe = launch(tmp_path, EXAMPLES / "survive_a_limit.py", *flags, imported=TORCH).splitlines()[:2]
    assert stock.startswith("stock: died after") and "not_memory" not in stock
    assert safe == "memsafe: finished all 96 batches"


@needs("nbclient", "ipykernel")
def test_the_notebook_runs_on_a_real_kernel_and_shows_its_results_as_tables(tmp_path):
    execute = "import sys, nbclient, nbformat as f; f.write(nbclient.execute(f.read(sys.argv[1], 4)), 'done.ipynb')"
    launch(tmp_path, "-c", execute, EXAMPLES / "tour.ipynb")
    cells = json.loads((tmp_path / "done.ipynb").read_text(encoding="utf-8"))["cells"]
    results = [each for cell in cells for each in cell.get("outputs", ()) if each["output_type"] == "execute_result"]
    pages = ["".join(result["data"]["text/html"]) for result in results]
    for page, word in zip(pages, ("num_workers", "parameters", "verdict", "batches"), strict=True):
        assert "<table" in page and word in page
