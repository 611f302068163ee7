"""How many copies of an annotation list the ranks of a node and their workers hold, by proportional set size. Linux.

torchrun --nproc-per-node 4 benchmarks/node_copies.py torchrun
python benchmarks/node_copies.py lightning

Every rank reads the whole list, after a pass over a tiny one that gives the baseline. Under Lightning, rank 0 builds
the list before the other ranks exist, so each rank's growth in that early call is added.
"""

import argparse
import json
import os
import pickle
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import psutil
import torch
import torch.distributed as dist

import memsafe

MIB = 1 << 20


def annotation(number: int) -> dict[str, Any]:
    boxes = [[float(number + box), 2.0 * box, 3.0 * box, 4.0 * box] for box in range(4)]
    return {"file": f"{number:012}.jpg", "boxes": boxes, "caption": str(number).rjust(800), "builder": os.getpid()}


class Builders:
    def __init__(self, annotations: Sequence[dict[str, Any]]) -> None:
        self.annotations = annotations

    def __len__(self) -> int:
        return len(self.annotations)

    def __getitem__(self, index: int) -> int:
        return self.annotations[index]["builder"]


def pss_bytes(processes: Iterable[psutil.Process]) -> int:
    """Without files' pages, whose share moves as other programs load the same libraries."""
    text = "".join(Path(f"/proc/{process.pid}/smaps_rollup").read_text() for process in processes)
    return 1024 * sum(map(int, re.findall(r"Pss_(?:Anon|Shmem): +(\d+)", text)))


def from_all_ranks(value: object) -> list[Any]:
    values: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def read_and_weigh(annotations: Sequence[dict[str, Any]]) -> tuple[int, int, int]:
    """Over all ranks: the PSS, the workers and ranks, and the processes that built what was read."""
    loader = memsafe.DataLoader(Builders(annotations), 256, num_workers=2, persistent_workers=True)
    builders = {builder for batch in loader for builder in batch.tolist()}
    dist.barrier()
    ranks = from_all_ranks(os.getpid())
    everyone = {each for pid in ranks for each in (psutil.Process(pid), *psutil.Process(pid).children(recursive=True))}
    total_bytes = pss_bytes(everyone)
    return total_bytes, len(everyone), len(set().union(*from_all_ranks(builders)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("launcher", choices=["torchrun", "lightning"])
    parser.add_argument("--ranks", type=int, default=4, help="for Lightning")
    parser.add_argument("--mib", type=int, default=500, help="of the items' pickles")
    parser.add_argument("--generator", action="store_true", help="build with a generator, not a list")
    parser.add_argument("--per-rank", action="store_true", help="use SharedList(items), not on_node")
    arguments = parser.parse_args()
    length = arguments.mib * MIB // len(pickle.dumps(annotation(10**5), pickle.HIGHEST_PROTOCOL))

    def build() -> Iterator[dict[str, Any]] | list[dict[str, Any]]:
        items = map(annotation, range(length))
        return items if arguments.generator else list(items)

    def share() -> Sequence[dict[str, Any]]:
        return memsafe.SharedList(build()) if arguments.per_rank else memsafe.SharedList.on_node("annotations", build)

    def report(get_annotations: Any, early_bytes: int = 0) -> None:
        before_bytes, _, _ = read_and_weigh(memsafe.SharedList(map(annotation, range(1024))))
        after_bytes, processes, builders = read_and_weigh(get_annotations())
        growth_mib = (after_bytes - before_bytes + sum(from_all_ranks(early_bytes))) / MIB
        if dist.get_rank() == 0:
            figures = {"growth_mib": round(growth_mib), "copies": round(growth_mib / arguments.mib, 3)}
            print(json.dumps({**figures, "processes": processes, "builders": builders}))

    if arguments.launcher == "torchrun":
        dist.init_process_group("gloo")
        report(share)
        dist.destroy_process_group()
        return

    import lightning

    start_bytes = pss_bytes([psutil.Process()])
    annotations = share()
    early_bytes = max(0, pss_bytes([psutil.Process()]) - start_bytes)

    class Model(lightning.LightningModule):
        def test_step(self, *_: object) -> None:
            report(lambda: annotations, early_bytes)

    quiet = {"logger": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(accelerator="cpu", devices=arguments.ranks, strategy="ddp", **quiet)
    trainer.test(Model(), [torch.zeros(1)], verbose=False)


if __name__ == "__main__":
    main()
