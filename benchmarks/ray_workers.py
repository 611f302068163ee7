"""Decode JPEGs with memsafe's Ray actors, with Ray Data on the same cluster, and with memsafe's local workers.

Each has the same number of workers. They take turns, after one epoch to warm up, and an epoch is timed from its first
batch to its last, so that nobody is charged for starting. The figures are medians. Without --address, this starts a
cluster of one node on the loopback address.
"""

import argparse
import contextlib
import logging
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).resolve().parent.parent
if not __package__:
    sys.path[0] = str(ROOT)

import torch  # noqa: E402

import memsafe  # noqa: E402
from benchmarks import workloads  # noqa: E402
from examples.train_ray import private_cluster  # noqa: E402

BATCH_SIZE = 32
Batches = Callable[[], Iterable[Any]]


class Timing(NamedTuple):
    seconds: float
    trainer_cpu_seconds: float
    """Both are for one batch. The second counts all of this process's threads, Ray's among them."""


def time_epoch(batches: Iterable[Any], dataset: workloads.Jpegs) -> Timing:
    marks, labels = [], []
    for _, batch_labels in batches:
        marks.append((time.perf_counter(), time.process_time()))
        labels += batch_labels.tolist()
    assert sorted(labels) == sorted(index % 1000 for index in range(len(dataset))), "samples are missing"
    return Timing(*((last - first) / (len(marks) - 1) for first, last in zip(marks[0], marks[-1], strict=True)))


def with_ray_data(dataset: workloads.Jpegs, workers: int) -> Batches:
    """One block for each batch, which spares Ray Data any slicing and joining. It does not keep the order."""
    import ray.data

    def decode(row: dict[str, Any]) -> dict[str, Any]:
        image, label = dataset[int(row["id"])]
        return {"image": image.numpy(), "label": label}

    ray.data.DataContext.get_current().enable_progress_bars = False
    logging.getLogger("ray.data").setLevel(logging.ERROR)
    rows = ray.data.range(len(dataset), override_num_blocks=len(dataset) // BATCH_SIZE)
    rows = rows.map(decode, compute=ray.data.TaskPoolStrategy(size=workers))
    return lambda: ((each["image"], each["label"]) for each in rows.iter_torch_batches(batch_size=BATCH_SIZE))


def one_workers_batch(dataset: workloads.Jpegs) -> tuple[float, Any]:
    """Return the CPU seconds that it takes to make a batch, and the batch."""
    seconds = []
    for _ in range(5):
        started_at = time.process_time()
        batch = torch.utils.data.default_collate([dataset[index] for index in range(BATCH_SIZE)])
        seconds.append(time.process_time() - started_at)
    return statistics.median(seconds), batch


def flat_out_cpu_seconds(batch: Any, batches: int, workers: int) -> float:
    """Return the trainer's CPU time for a batch that the actors have ready, so that none of it is spent on waiting."""
    loader = memsafe.DataLoader([batch] * batches, None, num_workers=workers, persistent_workers=True, executor="ray")
    for _ in range(2):  # The first pass touches the buffers and the object store.
        started_at = time.process_time()
        for _ in loader:
            pass
    return (time.process_time() - started_at) / batches


@contextlib.contextmanager
def connected(address: str | None, workers: int) -> Iterator[None]:
    if address:
        import ray

        ray.init(address, runtime_env={"py_modules": [str(ROOT / "benchmarks")]})
        yield
        return
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    # The persistent actors keep their CPUs while Ray Data has its turn.
    with private_cluster(cpus=2 * workers, store_bytes=1 << 30):
        yield


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--batches", type=int, default=48, help="in each epoch")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--address", help="a running cluster with twice as many CPUs as workers, such as auto")
    arguments = parser.parse_args()
    if arguments.batches < 2 or min(arguments.workers, arguments.rounds) < 1:
        parser.error("it needs at least two batches, one worker and one round")
    torch.set_num_threads(1)
    dataset, workers = workloads.Jpegs(arguments.batches * BATCH_SIZE), arguments.workers
    worker_seconds, batch = one_workers_batch(dataset)
    settings: dict[str, Any] = {"batch_size": BATCH_SIZE, "num_workers": workers, "persistent_workers": True}
    local = memsafe.DataLoader(dataset, **settings)
    time_epoch(local, dataset)  # Its workers are forked here, before there are any sockets of Ray's to inherit.
    with connected(arguments.address, workers):
        on_ray = memsafe.DataLoader(dataset, **settings, executor="ray")
        ways = {
            "memsafe on Ray": lambda: on_ray,
            "Ray Data": with_ray_data(dataset, workers),
            "memsafe, local": lambda: local,
        }
        assert torch.equal(next(iter(on_ray))[0], next(iter(local))[0]), "the batches differ"
        for name in ("memsafe on Ray", "Ray Data"):
            time_epoch(ways[name](), dataset)
        rounds = [{name: time_epoch(way(), dataset) for name, way in ways.items()} for _ in range(arguments.rounds)]
        on_ray = None  # Its actors give their CPUs back.
        least_seconds = flat_out_cpu_seconds(batch, arguments.batches, workers)
    medians = {
        name: Timing(*map(statistics.median, zip(*(each[name] for each in rounds), strict=True))) for name in ways
    }
    ours = medians["memsafe on Ray"]
    print("| Loader | Images/s | Range | memsafe on Ray, relative to it | Trainer's CPU for each batch |")
    print("| --- | --- | --- | --- | --- |")
    for name, (seconds, cpu_seconds) in medians.items():
        rates = [BATCH_SIZE / each[name].seconds for each in rounds]
        speeds = f"{BATCH_SIZE / seconds:.0f} | {min(rates):.0f} to {max(rates):.0f} | {seconds / ours.seconds:.2f}x"
        print(f"| {name} | {speeds} | {1000 * cpu_seconds:.1f} ms |")
    size_bytes = batch[0].nbytes
    print(
        f"\nA batch of {size_bytes / 1e6:.0f} MB takes a worker {1000 * worker_seconds:.0f} ms, and the trainer "
        f"{1000 * least_seconds:.1f} ms when it never waits.\nEstimate: one core of the trainer can take about "
        f"{worker_seconds / least_seconds:.0f} remote workers. They would send "
        f"{8 * size_bytes / least_seconds / 1e9:.0f} Gbit/s, whose receipt by Ray's own process is not counted."
    )


if __name__ == "__main__":
    main()
