"""Turns a missing `__main__` guard into one short error in the parent.

A spawned worker imports the main module before it gets its socket. At that point it knows only its own process name, so
the name carries the path of a file, the note, in which the worker can write why it died. In newer Pythons the fork
server imports the main module instead. We cannot name that process, so it finds the path in its environment.
"""

import contextlib
import linecache
import multiprocessing
import os
import secrets
import sys
import tempfile
import traceback
from collections.abc import Iterator
from pathlib import Path
from types import TracebackType
from typing import Any

from memsafe._base.notices import is_importing_main

_NOTE_MARK, _NOTE_VARIABLE = " memsafe-note=", "_MEMSAFE_NOTE"


class MissingGuardError(RuntimeError):
    """Workers were started while the main module was being imported."""


def refuse_while_importing() -> None:
    """Raise `MissingGuardError` if the main module is being imported, where `multiprocessing` would also refuse.

    Call this just before spawning a process.
    """
    if not is_importing_main():
        return
    error = MissingGuardError(_describe(traceback.extract_stack()))
    name = multiprocessing.current_process().name
    note_path = os.environ.get(_NOTE_VARIABLE, "") if name == "MainProcess" else name.partition(_NOTE_MARK)[2]
    usual_hook = sys.excepthook

    def tell_parent(kind: type[BaseException], raised: BaseException, trace: TracebackType | None) -> None:
        if isinstance(raised, MissingGuardError):
            with contextlib.suppress(OSError), open(note_path, "x", encoding="utf-8", errors="replace") as note:
                note.write(str(raised))
                return
        usual_hook(kind, raised, trace)

    if note_path:
        sys.excepthook = tell_parent  # Do not exit here: as with stock, a program may catch the error and continue.
    raise error


@contextlib.contextmanager
def with_error_file(process: Any) -> Iterator[None]:
    """Give the path of a note to a process that is started inside this context and is not forked."""
    with contextlib.suppress(OSError):  # With no temporary folder, the process prints its own error.
        note_path = os.environ[_NOTE_VARIABLE] = str(Path(tempfile.gettempdir(), f"memsafe-{secrets.token_hex(8)}"))
        process.name += f"{_NOTE_MARK}{note_path}"
    try:
        yield
    except (OSError, EOFError):  # The fork server may have died.
        if note := read_error_file(process):
            raise MissingGuardError(note) from None
        raise
    finally:
        os.environ.pop(_NOTE_VARIABLE, None)


def take_usual_name() -> None:
    """Remove the note's path from this worker's process name, which may appear in the user's logs."""
    process = multiprocessing.current_process()
    process.name = process.name.partition(_NOTE_MARK)[0]


def read_error_file(process: Any) -> str:
    """Read and delete the note that a dead process left. Return an empty string if there is none."""
    _, mark, note_path = process.name.partition(_NOTE_MARK)
    text = ""
    if mark:
        with contextlib.suppress(OSError):
            text = Path(note_path).read_text(encoding="utf-8")
            Path(note_path).unlink()
    return text


def _describe(stack: traceback.StackSummary) -> str:
    start = max((number for number, frame in enumerate(stack) if frame.name == "<module>"), default=0)
    statement = stack[start]
    innermost = [frame for frame in stack[start:] if frame.filename == statement.filename][-1]
    inner_place = "" if innermost is statement else f" (at line {innermost.lineno})"
    source = linecache.getline(statement.filename, statement.lineno or 0).strip()
    return (
        f"{statement.filename}:{statement.lineno}: missing __main__ guard. `{source}` starts DataLoader workers"
        f"{inner_place}, and each spawned worker runs it again as it imports the script. "
        'Move it under `if __name__ == "__main__":`.'
    )
