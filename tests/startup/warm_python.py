"""Imports the modules that it is given, then forks to run each command line that `tests/warm.py` sends.

A fork leaves `serve` and goes on as `python ARGUMENTS` would, to the interpreter's usual exit.
"""

import gc
import importlib
import os
import runpy
import select
import sys
import types
from multiprocessing.connection import Connection
from pathlib import Path

from tests.heap import move_into_huge_pages


def serve(requests, replies):
    """Returns only in a fork, with its request."""
    while True:
        try:
            request = requests.recv()
        except EOFError:
            os._exit(0)
        readers, writers = zip(os.pipe(), os.pipe(), strict=True)
        if not (pid := os.fork()):
            for stream, writer in enumerate(writers, 1):
                os.dup2(writer, stream)
            for descriptor in (*readers, *writers):
                os.close(descriptor)
            return request
        for writer in writers:
            os.close(writer)
        output = read_to_the_end(readers)
        replies.send((os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), *output))


def read_to_the_end(readers):
    chunks, unfinished = {reader: [] for reader in readers}, set(readers)
    while unfinished:
        for reader in select.select(unfinished, [], [])[0]:
            chunks[reader].append(os.read(reader, 1 << 16))
            if not chunks[reader][-1]:
                unfinished.remove(reader)
                os.close(reader)
    return [b"".join(each).decode(errors="replace") for each in chunks.values()]


def run(arguments, folder, environment):
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    sys.modules["__main__"] = main = types.ModuleType("__main__")
    match arguments:
        case ["-m", name, *rest]:
            sys.argv, sys.path[0] = ["-m", *rest], folder
            runpy.run_module(name, run_name="__main__", alter_sys=True)
        case ["-c", source, *rest]:
            sys.argv, sys.path[0] = ["-c", *rest], ""
            exec(compile(source, "<string>", "exec"), vars(main))
        case [path, *_]:
            main.__file__ = os.path.abspath(path)
            sys.argv, sys.path[0] = arguments, os.path.dirname(main.__file__)
            exec(compile(Path(path).read_bytes(), main.__file__, "exec"), vars(main))


if __name__ == "__main__":
    for name in sys.argv[3:]:
        importlib.import_module(name)
    if "torch._dynamo" in sys.modules:
        gc.freeze()  # Collecting all this takes seconds at each exit. The tests of exits import only torch.
    move_into_huge_pages()
    with Connection(int(sys.argv[1])) as requests, Connection(int(sys.argv[2])) as replies:
        request = serve(requests, replies)
    run(*request)
