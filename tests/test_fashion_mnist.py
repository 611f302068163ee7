"""The example, run as a user runs it, with the stock loader as the oracle."""

import gzip
import importlib.util
import re
import struct
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType

import numpy as np
import pytest

from tests.scripts import ROOT, run_python
from tests.warm import OPTIMIZERS

EXAMPLE = ROOT / "examples" / "fashion_mnist.py"
REAL_DATA = Path("/usr/share/datasets/fashion-mnist")
IMAGES, LABELS = "train-images-idx3-ubyte", "train-labels-idx1-ubyte"
COUNT = 600  # Four whole batches and a short one.


def run(*args: str | Path) -> subprocess.CompletedProcess[str]:
    """`test_packaging.py` runs it in a new interpreter."""
    return subprocess.CompletedProcess(args, *run_python([EXAMPLE, *args], ROOT, imported=OPTIMIZERS))


def train(losses: Path, *args: str | Path) -> tuple[subprocess.CompletedProcess[str], list[float]]:
    result = run("--losses", losses, *args)
    assert result.returncode == 0, result.stderr
    return result, [float(line) for line in losses.read_text().splitlines()]


def accuracy(result: subprocess.CompletedProcess[str]) -> float:
    (percent,) = re.findall(r"Test accuracy: ([\d.]+)%", result.stdout)
    return float(percent)


def idx(array: np.ndarray) -> bytes:
    return struct.pack(f">4B{array.ndim}I", 0, 0, 8, array.ndim, *array.shape) + array.astype(np.uint8).tobytes()


def arrays() -> tuple[np.ndarray, np.ndarray]:
    random = np.random.default_rng(0)
    return random.integers(256, size=(COUNT, 28, 28)), random.integers(10, size=COUNT)


def write_data(folder: Path, suffix: str = "", pack: Callable[[bytes], bytes] = bytes) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    images, labels = arrays()
    for split in ("train", "t10k"):
        (folder / f"{split}-images-idx3-ubyte{suffix}").write_bytes(pack(idx(images)))
        (folder / f"{split}-labels-idx1-ubyte{suffix}").write_bytes(pack(idx(labels)))
    return folder


@pytest.fixture(scope="module")
def example() -> ModuleType:
    """The example as a module, which spares each test of its reader a new interpreter."""
    import torch

    spec = importlib.util.spec_from_file_location("fashion_mnist", EXAMPLE)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    # The script sets torch's global state, which other tests must not inherit.
    with pytest.MonkeyPatch.context() as patch, torch.random.fork_rng(devices=[]):
        patch.setattr(sys, "argv", [str(EXAMPLE), "--generated", "--stock"])
        patch.setattr(torch.backends.cudnn, "deterministic", torch.backends.cudnn.deterministic)
        spec.loader.exec_module(module)
    return module


@pytest.mark.slow
def test_generated_data_gives_the_stock_losses(tmp_path: Path) -> None:
    _, expected = train(tmp_path / "stock", "--generated", "--epochs", "2", "--stock")
    result, losses = train(tmp_path / "memsafe", "--generated", "--epochs", "2")
    assert len(losses) == 2 * 47
    assert losses == expected
    assert "generated, not Fashion-MNIST" in result.stdout
    assert re.search(r"Loader: memsafe\n.*worker.*\nTrained", result.stdout, re.DOTALL | re.IGNORECASE)
    assert "47/47" in result.stderr
    assert accuracy(result) > 90


@pytest.mark.slow
def test_spawned_workers_give_the_stock_losses(tmp_path: Path) -> None:
    folder = write_data(tmp_path / "data")
    # Stock's losses are the same however its workers start, and each spawned one would import torch.
    _, expected = train(tmp_path / "stock", folder, "--workers", "1", "--stock")
    result, losses = train(tmp_path / "memsafe", folder, "--workers", "1", "--start-method", "spawn")
    assert len(losses) == 5
    assert losses == expected
    assert result.stdout.count(f"Data: Fashion-MNIST from {folder}") == 1


@pytest.mark.skipif(not REAL_DATA.is_dir(), reason="needs Debian's dataset-fashion-mnist")
@pytest.mark.timeout(600)
@pytest.mark.slow
def test_fashion_mnist_reaches_85_percent_with_the_stock_losses(
    tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # More would only slow so small a model. The other runs have them.
    stock, expected = train(tmp_path / "stock", "--workers", "2", "--stock")
    result, losses = train(tmp_path / "memsafe", "--workers", "2")
    assert str(REAL_DATA) in result.stdout
    assert len(losses) == 469
    assert losses == expected
    assert accuracy(result) == accuracy(stock) >= 85


@pytest.mark.parametrize(
    ("subfolder", "suffix", "pack"),
    [
        pytest.param("", "", bytes, id="unpacked"),
        pytest.param("", ".gz", gzip.compress, id="packed"),
        pytest.param("", ".gz", bytes, id="unpacked-but-named-gz"),
        pytest.param("FashionMNIST/raw", "", bytes, id="torchvision-root"),
        pytest.param("raw", ".gz", gzip.compress, id="torchvision-dataset"),
    ],
)
def test_every_layout_reads_the_same(
    example: ModuleType, tmp_path: Path, subfolder: str, suffix: str, pack: Callable[[bytes], bytes]
) -> None:
    write_data(tmp_path / subfolder, suffix, pack)
    for found, expected in zip(example.read_split(tmp_path, "train"), arrays(), strict=True):
        np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize(
    ("name", "spoil", "cause"),
    [
        pytest.param(IMAGES, lambda raw: b"", "only 0 bytes", id="empty"),
        pytest.param(IMAGES, lambda raw: raw[:-1], "is truncated", id="truncated"),
        pytest.param(IMAGES, lambda raw: raw + b"\n", "is too long", id="too-long"),
        pytest.param(IMAGES, lambda raw: gzip.compress(raw)[:999], "truncated or damaged", id="truncated-gz"),
        pytest.param(IMAGES, lambda raw: gzip.compress(raw)[:-8] + bytes(8), "truncated or damaged", id="checksum"),
        pytest.param(IMAGES, lambda raw: b"<!DOCTYPE html><title>404</title>", "not an idx file", id="web-page"),
        pytest.param(IMAGES, lambda raw: idx(np.zeros(COUNT)), "not an idx file of images", id="labels-as-images"),
        pytest.param(IMAGES, lambda raw: idx(np.zeros((COUNT, 32, 32))), "32x32 pixels", id="other-size"),
        pytest.param(IMAGES, lambda raw: idx(np.zeros((0, 28, 28))), "no samples", id="no-samples"),
        pytest.param(LABELS, lambda raw: idx(np.zeros(7)), "7 labels for the 600 images", id="other-split"),
        pytest.param(LABELS, lambda raw: raw[:-1] + bytes([10]), "the label 10", id="other-classes"),
    ],
)
def test_bad_file_is_named_with_cause_and_fix(
    example: ModuleType, tmp_path: Path, name: str, spoil: Callable[[bytes], bytes], cause: str
) -> None:
    path = write_data(tmp_path) / name
    path.write_bytes(spoil(path.read_bytes()))
    with pytest.raises(example.DataError, match=f"{name} .*{cause}.*Replace it"):
        example.read_split(tmp_path, "train")


@pytest.mark.parametrize(("name", "cause"), [("absent", "does not exist"), (IMAGES, "is not a folder")])
def test_bad_folder_is_named_with_cause_and_fix(example: ModuleType, tmp_path: Path, name: str, cause: str) -> None:
    with pytest.raises(example.DataError, match=f"{name} {cause}. Give the folder"):
        example.read_split(write_data(tmp_path) / name, "train")


def test_missing_test_file_stops_the_script_before_training(tmp_path: Path) -> None:
    (write_data(tmp_path) / "t10k-labels-idx1-ubyte").unlink()
    result = run(tmp_path, "--stock")
    assert result.returncode == 1
    assert "has no t10k-labels-idx1-ubyte" in result.stderr
    assert "Traceback" not in result.stderr
    assert "Epoch" not in result.stderr
