"""Starts Ray's worker processes as forks of one that has imported torch and Ray, which take seconds for each actor.

The workers are real in every other way. Ray's node runs a stand-in for Python, which asks the server for a fork and
lives as long as that does.
"""

import contextlib
import gc
import importlib
import json
import os
import runpy
import select
import shlex
import signal
import socket
import sys
import tempfile
from pathlib import Path
from unittest import mock

from tests import warm

_MODULES = ("ray", "ray.train.torch", "memsafe._executors.ray.actor", "memsafe._dataloader")
_CLIENT = """
import json, os, socket, sys
with socket.socket(socket.AF_UNIX) as server:
    server.connect(sys.argv[1])
    server.sendall(json.dumps([sys.argv[2:], dict(os.environ)]).encode() + bytes([10]))
    server.recv(1)
"""
_STAND_IN = """#!/bin/sh
case "$1" in *setup_worker.py | *default_worker.py) exec {python} -S -c {client} {address} "$@" ;; esac
exec {python} "$@"
"""


@contextlib.contextmanager
def server():
    """Gives a context manager in which to call `ray.init`. Enter this before Ray is imported."""
    if not warm.IS_AVAILABLE:
        yield contextlib.nullcontext
        return
    with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as listener:
        listener.bind(address := f"{folder}/socket")
        listener.listen(64)
        words = {"python": sys.executable, "client": _CLIENT, "address": address}
        stand_in = Path(folder, "python")
        stand_in.write_text(_STAND_IN.format(**{name: shlex.quote(word) for name, word in words.items()}))
        stand_in.chmod(0o700)
        parent = os.getpid()
        if not (pid := os.fork()):
            try:
                _run_worker(*_serve(listener, parent))
            finally:
                os._exit(0)
        try:
            yield lambda: mock.patch.object(sys, "executable", str(stand_in))
        finally:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)


def _serve(listener, parent):
    """Returns only in a fork, with its arguments and its client's socket."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while os.getppid() == parent:
        if not select.select([listener], [], [], 1)[0]:
            continue
        client = listener.accept()[0]
        with client.makefile() as lines:
            arguments, environment = json.loads(lines.readline())
        os.environ.clear()
        os.environ.update(environment)
        for name in _MODULES:  # Not sooner, since Ray reads its variables when it is imported.
            importlib.import_module(name)
        gc.freeze()
        if not os.fork():
            listener.close()
            return arguments, client
        client.close()
    os._exit(0)


def _run_worker(arguments, client):
    os.setsid()  # Ray signals a worker's whole process group.
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    if arguments[0].endswith("setup_worker.py"):  # That would apply the runtime_env, and start a new Python.
        flags = dict(each.partition("=")[::2] for each in arguments)
        os.environ.update(json.loads(flags.get("--serialized-runtime-env-context", "{}")).get("env_vars") or {})
        arguments = [each for each in arguments[1:] if not each.startswith(("--serialized-runtime", "--language"))]
    sys.argv = arguments
    runpy.run_path(arguments[0], run_name="__main__")
