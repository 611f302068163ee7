"""Runs programs in processes of their own, for what cannot be done to the test process."""

import os
import socket
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import psutil

ROOT = Path(__file__).resolve().parent.parent
STARTUP = ROOT / "tests" / "startup"
PYTHONPATH = f"{ROOT}{os.pathsep}{STARTUP}"


def start_script(folder, source, *arguments, **options):
    path = Path(folder, "script.py")
    path.write_text(textwrap.dedent(source))
    environment = {**os.environ, "PYTHONPATH": PYTHONPATH}
    command = [sys.executable, str(path), *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, env=environment, text=True, **pipes, **options)


def run_script(folder, source, *arguments, exit_code=0):
    with start_script(folder, source, *arguments) as process:
        try:
            output, errors = process.communicate(timeout=200)
        finally:
            process.kill()
    assert process.returncode == exit_code, errors
    return output, errors


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def eventually(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not (held := condition()) and time.monotonic() < deadline:
        time.sleep(0.01)
    return held
