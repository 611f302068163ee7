"""The table of scripts for the guard checker, and the way in which they are labelled: by running them."""

import contextlib
import os
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import psutil

from tests.scripts import STARTUP

PROLOGUE = """\
import os
import sys
import torch
from torch.utils.data import DataLoader
data = [0, 1, 2, 3]
"""
# Every script starts a worker in the end, so "runs" always means that a worker imported it.
EPILOGUE = """\
if __name__ == "__main__":
    print(len(list(DataLoader(data, num_workers=1))), "batches")
"""
# The default of Windows and macOS. Unlike set_start_method, it leaves the script free to choose another.
SPAWN_BY_DEFAULT = """\
import multiprocessing.context as contexts
contexts._default_context._default_context = contexts._concrete_contexts["spawn"]
"""


@dataclass(frozen=True)
class Script:
    name: str
    label: str
    source: str

    def write(self, folder):
        path = Path(folder, "script.py")
        path.write_text(self.source, encoding="utf-8")
        return path


def marked_lines(source):
    return [number for number, line in enumerate(source.split("\n"), 1) if line.endswith("# <-")]


def read_table():
    text = Path(__file__).with_name("scripts.txt").read_text(encoding="utf-8")
    _, *parts = re.split(r"^=== (.*): (fails|runs)\n", text, flags=re.MULTILINE)
    rows = zip(parts[::3], parts[1::3], parts[2::3], strict=True)
    return {name: Script(name, label, PROLOGUE + body + EPILOGUE) for name, label, body in rows}


SCRIPTS = read_table()


def run_under_spawn(path):
    """Gives "fails" if a worker tried to start workers during its import, or "runs", and the output."""
    site = path.parent / "site"
    site.mkdir(exist_ok=True)
    (site / "sitecustomize.py").write_text((STARTUP / "sitecustomize.py").read_text() + SPAWN_BY_DEFAULT)
    environment = {**os.environ, "PYTHONPATH": str(site), "OMP_NUM_THREADS": "1"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    output = ""
    with psutil.Popen([sys.executable, path], cwd=path.parent, env=environment, text=True, **pipes) as process:
        try:
            for line in process.stdout:
                output += line
                if "bootstrapping phase" in line:
                    return "fails", output
            assert process.wait() == 0, output
            return "runs", output
        finally:
            end_tree(process)  # A pool would replace its failed workers for ever.


def end_tree(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        process.suspend()
        for each in [*process.children(recursive=True), process]:
            with contextlib.suppress(psutil.NoSuchProcess):
                each.kill()
