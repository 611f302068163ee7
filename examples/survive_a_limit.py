"""One loop, one leaking dataset, one memory limit: the stock loader dies, and memsafe's finishes.

    python examples/survive_a_limit.py [--watchdog]

It is safe on a laptop, since the whole dataset can leak only 1.5 GiB. On Linux the limit is the kernel's (`ulimit -d`),
and memsafe needs no telling. Elsewhere, or with --watchdog, a thread plays the OOM killer, and memsafe is told the
limit through `memory_budget`.
"""

import argparse
import contextlib
import multiprocessing
import sys
import threading
import time

import numpy as np
import psutil
import torch

import memsafe

MIB = 1 << 20
SAMPLES, LEAK_PER_SAMPLE_BYTES = 768, 2 * MIB
KERNEL_ALLOWS_BYTES = 300 * MIB  # For each process, on top of what Python and torch take.
WATCHDOG_ALLOWS_BYTES = 900 * MIB  # For both workers together, on top of what Python and torch take.


class CachingImages(torch.utils.data.Dataset):
    """Keeps every image that it has decoded, as many real datasets do by mistake."""

    def __init__(self) -> None:
        self.cache: dict[int, np.ndarray] = {}

    def __len__(self) -> int:
        return SAMPLES

    def __getitem__(self, index: int) -> torch.Tensor:
        self.cache[index] = np.full(LEAK_PER_SAMPLE_BYTES, index % 256, np.uint8)
        time.sleep(0.002)  # The decoding.
        return torch.tensor(self.cache[index][:16])


def limit_by_kernel() -> None:
    process = psutil.Process()
    limit_bytes = process.memory_info().data + KERNEL_ALLOWS_BYTES
    process.rlimit(psutil.RLIMIT_DATA, (limit_bytes, limit_bytes))


def held_bytes(process: psutil.Process) -> int:
    """Without torch's libraries, where the system can tell them apart. Windows limits what is committed."""
    memory = process.memory_info()
    return memory.vms if sys.platform == "win32" else memory.rss - getattr(memory, "shared", 0)


def limit_by_watchdog() -> int:
    """Returns a budget that stays below the limit."""
    two_pythons_bytes = 2 * held_bytes(psutil.Process())

    def watch() -> None:
        while True:
            with contextlib.suppress(psutil.Error):
                sizes_bytes = {child: held_bytes(child) for child in psutil.Process().children(recursive=True)}
                if sum(sizes_bytes.values()) > two_pythons_bytes + WATCHDOG_ALLOWS_BYTES:
                    max(sizes_bytes, key=sizes_bytes.get).kill()
            time.sleep(0.02)

    threading.Thread(target=watch, daemon=True).start()
    # A forked worker shares Python and torch with this process, so a budget does not count them.
    return WATCHDOG_ALLOWS_BYTES * 2 // 3 + (0 if multiprocessing.get_start_method() == "fork" else two_pythons_bytes)


def run_epoch(name: str, loader: torch.utils.data.DataLoader) -> None:
    done = 0
    try:
        try:
            for _ in loader:
                done += 1
        except (OSError, EOFError):
            time.sleep(2)  # A killed worker's socket can break first. torch then raises the cause from a signal.
            raise
    except (MemoryError, RuntimeError, OSError, EOFError) as error:
        print(f"{name}: died after {done} of {len(loader)} batches ({memsafe.explain(error).kind})")
    else:
        print(f"{name}: finished all {done} batches")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--watchdog", action="store_true", help="do not use the kernel's limit, even on Linux")
    uses_watchdog = parser.parse_args().watchdog or sys.platform != "linux"
    budget_bytes = (limit_by_watchdog if uses_watchdog else limit_by_kernel)()

    run_epoch("stock", torch.utils.data.DataLoader(CachingImages(), batch_size=8, num_workers=2))
    loader = memsafe.DataLoader(CachingImages(), batch_size=8, num_workers=2, memory_budget=budget_bytes)
    run_epoch("memsafe", loader)
    print(loader.stats())


if __name__ == "__main__":
    main()
