"""The inside of a `GuardedChild`, and what it says to its caller."""

import contextlib
import enum
import gc
import multiprocessing
import os
import signal
import threading
import time
import traceback
import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import psutil

from memsafe._base.out_of_memory import is_out_of_memory
from memsafe._inspection import connections
from memsafe._system.processes import volunteer_for_oom_kill
from memsafe._tools.shared import copying
from memsafe._tools.shared.mailbox import Mailbox
from memsafe._transport.errors import wrap_error

_WATCH_SECONDS, _POLL_SECONDS = 0.05, 0.002


class BadInput(Exception):
    """Carries an error in the arguments, which is raised for the caller as it is."""


@dataclass(frozen=True)
class OutOfMemory:
    """An allocation failed, or the headroom ran low."""


@dataclass(frozen=True)
class Raised:
    type_name: str
    message: str
    traceback: str
    activity: str
    wrapped: bytes
    """For `unwrap_error`."""


@dataclass(frozen=True)
class Stalled:
    activity: str
    seconds: float


@dataclass(frozen=True)
class WorkerPids:
    """To be ended even if the child has died."""

    pids: tuple[int, ...]


class Signal(enum.Enum):
    STARTED = enum.auto()
    IDLE = enum.auto()


class TaskContext:
    def __init__(self, mailbox: Mailbox) -> None:
        self.send = mailbox.send
        """An answer may be sent this way, ahead of a slow clean-up. The task then returns None."""
        self.activity: tuple[str, object] = "", None
        """What the task waits for, as a template and its argument: cheap enough to be set for each sample."""
        self.by_value = False
        """Whether the subject's classes and functions could not be sent by name."""
        self.subject_is_untouched = False
        """Set by a task to spare the next one a new copy."""

    def describe_activity(self) -> str:
        template, detail = self.activity
        return template.format(detail)[:200]


def main(folder: str, subject: object = None) -> None:
    """Only a forked process is given the subject."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the whole group, and the caller ends this tree.
    volunteer_for_oom_kill()
    warnings.simplefilter("ignore")
    # Workers that are killed would leave their sockets' folders behind.
    multiprocessing.current_process()._config["tempdir"] = folder  # type: ignore[attr-defined]
    if subject is not None:
        gc.freeze()  # The caller's garbage is not this process's to finalise.
        _reopen_files()
        connections.unshare({"arguments": subject}, keeps_bare_sockets=True)
    mailbox = Mailbox(Path(folder), is_caller=False)
    tool, caller_pid, prepare = mailbox.receive()
    prepare()
    context = TaskContext(mailbox)
    threading.Thread(target=_watch, args=(psutil.Process(caller_pid), context), daemon=True).start()
    context.send(Signal.STARTED)
    while True:
        while (task := mailbox.receive()) is None:
            time.sleep(_POLL_SECONDS)
        try:
            if subject is None:
                context.activity = "a copy of its arguments", None
                subject, context.by_value = copying.load(Path(folder))
            context.activity, context.subject_is_untouched = ("", None), False
            answer = task(subject, context)
        except Exception as error:
            answer = _report(error, tool, context.describe_activity())
        context.activity, subject = ("", None), subject if context.subject_is_untouched else None
        if answer is not None:
            context.send(answer)
        context.send(Signal.IDLE)


def _report(error: Exception, tool: str, activity: str) -> BadInput | OutOfMemory | Raised:
    if isinstance(error, BadInput):
        return BadInput(*error.args)  # Without the traceback, which holds the subject.
    if is_out_of_memory(error):
        return OutOfMemory()
    wrapped = wrap_error(f"while {tool} waited for {activity}")
    return Raised(type(error).__name__, str(error).strip(), traceback.format_exc(), activity, wrapped)


def _watch(caller: psutil.Process, context: TaskContext) -> None:
    """Tell the caller what is taking so long, and do not outlive it."""
    seen, since = context.activity, time.monotonic()
    while is_running(caller):
        time.sleep(_WATCH_SECONDS)
        if context.activity is not seen:
            seen, since = context.activity, time.monotonic()
        elif seen[0]:
            with contextlib.suppress(OSError):
                context.send(Stalled(context.describe_activity(), time.monotonic() - since))
    kill(psutil.Process().children(recursive=True))
    os._exit(1)


def _reopen_files() -> None:
    """A forked process shares its open files' positions, so reading here would move the caller's."""
    with contextlib.suppress(psutil.Error, OSError):
        for file in psutil.Process().open_files():
            if getattr(file, "mode", "") == "r":
                with contextlib.suppress(OSError), open(file.path, "rb", buffering=0) as own:
                    if os.path.sameopenfile(own.fileno(), file.fd):
                        own.seek(os.lseek(file.fd, 0, os.SEEK_CUR))
                        os.dup2(own.fileno(), file.fd)


def is_running(process: psutil.Process) -> bool:
    """Some containers never reap zombies."""
    try:
        return bool(process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    except psutil.Error:
        return False


def kill(processes: Iterable[psutil.Process]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.kill()
