"""Kill a Ray node in the middle of an epoch, and compare every batch with stock's. It needs Linux, root and iproute2.

Each of the two nodes has a network namespace of its own. One virtual cable joins them, and neither has a route out.
The second node cannot see the folder that holds the dataset's module, as another machine could not.
"""

import contextlib
import importlib
import os
import shlex
import subprocess
import sys
import tempfile
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
HEAD, OTHER = "10.99.0.1", "10.99.0.2"
BATCHES, BATCH_SIZE, KILL_AT = 60, 8, 21
STORE_BYTES = 100 << 20
MODULE = """
import os, random
import numpy as np
import torch

class Noise:
    count = 0

    def __len__(self):
        return {rows}

    def __getitem__(self, index):
        self.count += 1
        with open(f"{{os.environ['HOME']}}/made-{{index}}", "w") as note:  # Not in the batch, whose bits must not vary.
            note.write(os.environ["NODE_NAME"])
        return torch.rand(3, 96, 96) + random.random() + np.random.rand() + self.count, index

class Files(Noise):
    def __getitem__(self, index):
        with open(__file__) as file:
            return file.read()
"""


def run(command: str) -> None:
    subprocess.run(command.split(), check=True)


def wait_until(condition: Callable[[], Any]) -> None:
    deadline = time.monotonic() + 120
    while not condition():
        if time.monotonic() > deadline:
            sys.exit("the second node did not start")
        time.sleep(0.1)


@contextlib.contextmanager
def second_node(address: str, hidden_folder: Path) -> Iterator[subprocess.Popen[bytes]]:
    """Gives a process whose death takes the whole node with it, since the node has its own process namespace too."""
    ray_start = [sys.executable, "-m", "ray.scripts.scripts", "start", "--block", f"--address={address}"]
    ray_start += [f"--node-ip-address={OTHER}", "--num-cpus=2", f"--object-store-memory={STORE_BYTES}"]
    steps = [
        "read cable_is_there",
        f"ip link set lo up && ip address add {OTHER}/24 dev other && ip link set other up",
        f"mount -t tmpfs none {shlex.quote(str(hidden_folder))}",
        shlex.join([*ray_start, "--labels=role=loader"]),
    ]
    command = ["unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc", "sh", "-c", " && ".join(steps)]
    environment = {**os.environ, "NODE_NAME": "other"}
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, env=environment) as node:
        try:
            wait_until(lambda: os.readlink(f"/proc/{node.pid}/ns/net") != os.readlink("/proc/self/ns/net"))
            run(f"ip link set other netns {node.pid}")
            assert node.stdin
            node.stdin.write(b"\n")
            node.stdin.close()
            yield node
        finally:
            node.kill()


def compare(folder: Path) -> None:
    import ray
    import torch

    import memsafe

    warnings.filterwarnings("ignore", "This DataLoader will create")
    (modules := folder / "modules").mkdir()
    (modules / "only_on_the_head.py").write_text(MODULE.format(rows=BATCHES * BATCH_SIZE))
    sys.path.append(str(modules))
    datasets = importlib.import_module("only_on_the_head")

    def build(kind: Any, **options: Any) -> Any:
        generator = torch.Generator().manual_seed(0)
        return kind(datasets.Noise(), BATCH_SIZE, shuffle=True, num_workers=3, generator=generator, **options)

    expected = [pixels for pixels, _ in build(torch.utils.data.DataLoader)]
    settings = {"num_cpus": 2, "include_dashboard": False, "object_store_memory": STORE_BYTES}
    ray.init("local", _node_ip_address=HEAD, _temp_dir=str(folder), **settings)
    with second_node(ray.get_runtime_context().gcs_address, modules) as node:
        wait_until(lambda: ray.available_resources().get("CPU") == 4)
        there = {"label_selector": {"role": "loader"}}
        try:
            list(memsafe.DataLoader(datasets.Files(), num_workers=1, executor="ray", ray_actor_options=there))
            sys.exit("the second node can read the first one's files")
        except FileNotFoundError as error:
            print("A file that the second node lacks:", str(error).splitlines()[-1])
        loader, got, makers, waits = build(memsafe.DataLoader, executor="ray"), [], [], [time.monotonic()]
        for pixels, indices in loader:
            got.append(pixels)
            makers.append((folder / f"made-{indices[0]}").read_text())
            waits.append(time.monotonic())
            if len(got) == KILL_AT:
                node.kill()
    same = sum(map(torch.equal, got, expected))
    longest_seconds = max(after - before for before, after in zip(waits[KILL_AT:], waits[KILL_AT + 1 :], strict=False))
    print(f"Made before the kill: {dict(Counter(makers[:KILL_AT]))}. After it: {dict(Counter(makers[KILL_AT:]))}.")
    print(f"Restarts: {loader.stats().restarts}. The longest wait after the kill: {longest_seconds:.0f} s.")
    print(f"{same} of {len(expected)} batches are stock's.")
    if not (same == len(got) == len(expected) and "other" in makers[:KILL_AT] and loader.stats().restarts):
        sys.exit("FAILED")


def main() -> None:
    if sys.argv[1:]:
        sys.exit(__doc__)
    if not os.environ.pop("_IS_ISOLATED", ""):
        os.environ.update(_IS_ISOLATED="1", PYTHONPATH=str(ROOT))
        os.execvp("unshare", ["unshare", "--net", sys.executable, __file__])
    run("ip link set lo up")
    run("ip link add head type veth peer name other")
    run(f"ip address add {HEAD}/24 dev head")
    run(f"ip address add {HEAD}/32 dev lo")  # The cable goes with the second node, and the address must stay.
    run("ip link set head up")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        # As in `examples/train_ray.py`, these keep Ray from trying to reach any other host.
        Path(folder, "ray_bootstrap_config.yaml").write_text("{}")
        os.environ.update(HOME=folder, RAY_USAGE_STATS_ENABLED="0", RAY_USAGE_STATS_REPORT_URL="http://127.0.0.1:9")
        os.environ["NODE_NAME"] = "head"
        import ray

        try:
            compare(Path(folder))
        finally:
            ray.shutdown()


if __name__ == "__main__":
    main()
