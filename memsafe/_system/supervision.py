"""Runs a program as a child, so that its death can be reported, while it gets the signals that it would have got.

A signal that was sent to this process alone must be passed on. One that was sent to the whole group, as by Ctrl-C,
torchrun or SLURM, has reached the child already, and a second would cut its clean-up short. The two look the same from
here, so a witness process in the same group says whether it had the signal too. The witness also kills the child if
this process is killed.
"""

import contextlib
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import NoReturn

from memsafe._system.files import field, read

_WITNESS = """
import contextlib, os, signal, sys, time
pid, *numbers = map(int, input().split())
had_at = {}
for number in numbers:
    signal.signal(number, lambda number, _: had_at.update({number: time.monotonic()}))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
for line in sys.stdin:
    # An old one, as from a `killall python` that missed the parent, says nothing of this one.
    print(int(time.monotonic() - had_at.pop(int(line), float("-inf")) < 5), flush=True)
with contextlib.suppress(OSError):
    os.kill(pid, 9)
"""
# A scheduler that signals each process in turn needs a moment to reach the witness.
_ROUND_OF_SIGNALS_SECONDS = 0.05


def oom_kills() -> int | None:
    """How many processes the kernel has killed for memory since it started, in containers too. Linux only."""
    return field(read("/proc/vmstat") or b"", b"oom_kill ")


@contextlib.contextmanager
def _witness(watched: Sequence[str], creation_flags: int = 0) -> Iterator["subprocess.Popen[bytes]"]:
    # It shows the program's words, so that `pkill -f train.py`, which finds the other two processes, finds it too.
    command, pipe = [sys.executable, "-I", "-S", "-c", _WITNESS, *watched[1:]], subprocess.PIPE
    with subprocess.Popen(
        command, bufsize=0, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, creationflags=creation_flags
    ) as witness:
        try:
            yield witness
        finally:
            witness.kill()
            witness.wait()  # Before its input is closed, which would tell it to kill.


def _tell(witness: "subprocess.Popen[bytes]", *numbers: int) -> None:
    assert witness.stdin
    with contextlib.suppress(OSError):
        witness.stdin.write(" ".join(f"{number:d}" for number in numbers).encode() + b"\n")


if sys.platform == "win32":

    def supervise(command: Sequence[str], environment: Mapping[str, str]) -> int:
        """The child's exit code. The console sends Ctrl-C and Ctrl-Break to the child itself."""
        for number in (signal.SIGINT, signal.SIGBREAK):
            signal.signal(number, lambda *_: None)
        with (
            _witness(command, subprocess.CREATE_NO_WINDOW) as witness,
            subprocess.Popen(command, env=environment) as child,
        ):
            _tell(witness, child.pid)
            return child.wait()

    def end_as(exit_code: int) -> NoReturn:
        sys.exit(exit_code - (exit_code >> 31 << 32))  # A status such as 0xC0000005 must fit a signed number.

else:
    import resource

    _NAMES = ("HUP", "INT", "QUIT", "TERM", "USR1", "USR2", "ALRM", "XCPU", "URG", "WINCH")

    def supervise(command: Sequence[str], environment: Mapping[str, str]) -> int:
        """The child's exit code, or minus the signal that killed it. Signals stay blocked: follow it with `end_as`."""
        awaited = {signal.SIGCHLD, *(signal.Signals[f"SIG{name}"] for name in _NAMES)}
        signal.signal(signal.SIGCHLD, lambda *_: None)  # macOS drops a signal that would be ignored, even if blocked.
        usual_mask = signal.pthread_sigmask(signal.SIG_BLOCK, awaited)  # The witness inherits this.
        with _witness(command) as witness:

            def before_the_program() -> None:
                # The child names itself, since this process could be killed before it had done so.
                signal.signal(signal.SIGPIPE, signal.SIG_IGN)
                _tell(witness, os.getpid(), *awaited)
                signal.signal(signal.SIGPIPE, signal.SIG_DFL)
                signal.pthread_sigmask(signal.SIG_SETMASK, usual_mask)

            child = subprocess.Popen(command, env=environment, close_fds=False, preexec_fn=before_the_program)
            while child.poll() is None:
                number = signal.sigwait(awaited)
                if number != signal.SIGCHLD and not _had_it_too(witness, number):
                    child.send_signal(number)
            return child.returncode

    def _had_it_too(witness: "subprocess.Popen[bytes]", number: int) -> bool:
        assert witness.stdout
        time.sleep(_ROUND_OF_SIGNALS_SECONDS)
        if number in signal.sigpending():  # `timeout` signals its child and then the group, and means one signal.
            signal.sigwait([number])
        _tell(witness, number)
        return witness.stdout.readline().strip() == b"1"

    def end_as(exit_code: int) -> NoReturn:
        """End as the child did, by the same signal if one killed it."""
        if exit_code < 0:
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # This process's core would overwrite the child's.
            with contextlib.suppress(OSError):  # SIGKILL's action cannot be set.
                signal.signal(-exit_code, signal.SIG_DFL)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [-exit_code])
            os.kill(os.getpid(), -exit_code)
        # A container's first process outlives its own signal.
        sys.exit(exit_code if exit_code >= 0 else 128 - exit_code)
