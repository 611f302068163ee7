"""Time a GPU training loop that copies its own batches against one that is given them on the device.

All runs pin their batches. The loop's own copy has non_blocking=True, and a step of matrix products follows.
"""

import sys
from pathlib import Path

if not __package__:
    sys.path[0] = str(Path(__file__).resolve().parent.parent)

from benchmarks import arguments, pinning


def main(argv: list[str] | None = None) -> int:
    pinned = {"pin_memory": True}
    return pinning.run(
        __doc__, [("stock", pinned), ("memsafe", pinned), ("memsafe", pinned | {"device": "cuda"})], argv
    )


if __name__ == "__main__":
    sys.exit(arguments.exit_status(main))
