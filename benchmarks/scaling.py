"""Time a resume near the end of a long epoch, and a batch as the samples, the epochs and the workers grow tenfold."""

import io
import sys
import time
from pathlib import Path

if not __package__:
    sys.path[0] = str(Path(__file__).resolve().parent.parent)

import psutil
import torch

from memsafe import DataLoader
from memsafe._base.text import format_bytes

RESUMED_SAMPLES, RESUMED_BATCH_SIZE, RESUMED_WORKERS = 10_000_000, 256, 8
BATCH_SIZE = 32


def resume_late() -> str:
    def build() -> DataLoader[int]:
        return DataLoader(range(RESUMED_SAMPLES), RESUMED_BATCH_SIZE, shuffle=True, num_workers=RESUMED_WORKERS)

    loader, file = build(), io.BytesIO()
    batches = iter(loader)
    for _ in range(len(loader) * 9 // 10):
        next(batches)
    torch.save(loader.state_dict(), file)
    expected = next(batches)
    del batches
    started_at, resumed = time.perf_counter(), build()
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    batches = iter(resumed)
    got = next(batches)
    seconds = time.perf_counter() - started_at
    if not torch.equal(got, expected):
        sys.exit("the resumed loader gave another batch")
    return f"Resuming at 90% of {RESUMED_SAMPLES:,} samples: {seconds:.2f} s, from {format_bytes(file.tell())}."


def cost(samples: int, epochs: int, workers: int) -> str:
    """The clock starts at the first batch, since starting the workers is no part of a batch."""
    loader = DataLoader(range(samples), BATCH_SIZE, shuffle=True, num_workers=workers, persistent_workers=True)
    before_bytes, started_at = psutil.Process().memory_info().rss, 0.0
    for _ in range(epochs):
        for _ in loader:
            started_at = started_at or time.perf_counter()
    microseconds = 1e6 * (time.perf_counter() - started_at) / (epochs * len(loader) - 1)
    grown_bytes = max(0, psutil.Process().memory_info().rss - before_bytes)
    return f"| {samples:,} | {epochs} | {workers} | {microseconds:.0f} µs | {format_bytes(grown_bytes)} |"


def main() -> None:
    cost(1000, 1, 2)  # Whatever is imported or allocated once.
    print("| Samples | Epochs | Workers | Time for a batch | Growth of the loop's process |")
    print("| --- | --- | --- | --- | --- |")
    for setting in ((100_000, 2, 2), (1_000_000, 2, 2), (100_000, 20, 2), (100_000, 2, 20)):
        print(cost(*setting), flush=True)
    print(f"\n{resume_late()}")


if __name__ == "__main__":
    main()
