"""Runs programs in processes of their own, for what cannot be done to the test process."""

import os
import socket
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import psutil

from tests import warm

ROOT = Path(__file__).resolve().parent.parent
STARTUP = ROOT / "tests" / "startup"
PYTHONPATH = f"{ROOT}{os.pathsep}{STARTUP}"
PATIENCE_SECONDS = 220


def write_script(folder, source):
    path = Path(folder, "script.py")
    path.write_text(textwrap.dedent(source))
    return path


def start_script(folder, source, *arguments, **options):
    environment = {**os.environ, "PYTHONPATH": PYTHONPATH}
    command = [sys.executable, str(write_script(folder, source)), *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, env=environment, text=True, **pipes, **options)


def run_script(folder, source, *arguments, exit_code=0, imported=()):
    """`imported` is one of the sets in `tests/warm.py`, for a script that need not import those modules itself."""
    command = [write_script(folder, source), *arguments]
    code, output, errors = run_python(command, os.getcwd(), imported=imported)
    assert code == exit_code, errors
    return output, errors


def run_python(arguments, folder, *, imported=(), **variables):
    """The exit code, output and errors of `python ARGUMENTS`."""
    environment = {**os.environ, "PYTHONPATH": PYTHONPATH, **variables}
    if imported and warm.IS_AVAILABLE:
        return warm.run(imported, arguments, folder, environment, PATIENCE_SECONDS)
    command, pipes = [sys.executable, *map(str, arguments)], {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, cwd=folder, env=environment, text=True, errors="replace", **pipes) as process:
        try:
            output, errors = process.communicate(timeout=PATIENCE_SECONDS)
        except BaseException:
            for each in [*psutil.Process(process.pid).children(recursive=True), process]:
                each.kill()
            raise
    return process.returncode, output, errors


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
