"""The stack of a process whose GIL is held, which no Python thread in it can report."""

import contextlib
import faulthandler
import linecache
import os
import re
import signal
import sys
import tempfile
import traceback
from typing import IO, Any

_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)


class StackDump:
    """The worker's end. Make it in the main thread, once the thread that is to take the signal has started."""

    def __init__(self) -> None:
        self.path = ""
        self._file: IO[Any] | None = None
        with contextlib.suppress(OSError, RuntimeError, MemoryError):
            if sys.platform == "linux" and hasattr(os, "memfd_create"):
                self._file = os.fdopen(os.memfd_create("stack"), "wb")
                self.path = f"/proc/{os.getpid()}/fd/{self._file.fileno()}"
            else:
                self._file = tempfile.NamedTemporaryFile(prefix="memsafe-stack-")  # noqa: SIM115
                self.path = self._file.name
            if sys.platform != "win32":
                faulthandler.register(signal.SIGURG, self._file, all_threads=True)
                # Delivered here, it would cut short whatever system call the dataset is in.
                signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGURG])

    def postpone(self, seconds: float) -> None:
        """Windows has no such signal, so there a timer dumps the stack unless a Python thread keeps putting it off."""
        if sys.platform == "win32" and self._file:
            with contextlib.suppress(RuntimeError):
                faulthandler.dump_traceback_later(seconds, file=self._file)


def request(pid: int) -> None:
    if sys.platform != "win32":
        with contextlib.suppress(OSError):
            os.kill(pid, signal.SIGURG)


def of_thread(thread: int) -> str:
    """A dump like `faulthandler`'s. It reads no source file, which would make a hung process look busy."""
    frames = traceback.walk_stack(sys._current_frames().get(thread))
    return "".join(
        f'  File "{each.f_code.co_filename}", line {line} in {each.f_code.co_name}\n' for each, line in frames
    )


def read(path: str) -> str:
    """The main thread's last dump. Empty if none."""
    try:
        with open(path, "rb", opener=lambda name, flags: os.open(name, flags | getattr(os, "O_TEMPORARY", 0))) as file:
            text = file.read().decode(errors="replace").replace("\r", "")
    except OSError:
        return ""
    return text.rpartition("(most recent call first)")[2]


def as_traceback(dump: str, below_folder: str) -> str:
    """From below the innermost frame in a folder, or else that frame alone."""
    lines: list[str] = []
    for name, number, function in _FRAME.findall(dump):
        if lines and name.startswith(below_folder):
            break
        source = linecache.getline(name, int(number)).strip()
        lines.append(f'  File "{name}", line {number}, in {function}\n' + f"    {source}\n" * bool(source))
    return "".join(reversed(lines))


def remove(path: str) -> None:
    """A killed worker cannot do this itself."""
    if path and not path.startswith("/proc/"):
        with contextlib.suppress(OSError):
            os.unlink(path)
