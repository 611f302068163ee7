"""Turns a missing `__main__` guard into one short error.

A spawned worker imports the main module before it is given its socket. All that it knows by then is its name, so the
name carries the path of a note in which it can say why it died.
"""

import contextlib
import linecache
import multiprocessing
import secrets
import sys
import tempfile
import traceback
from pathlib import Path
from types import TracebackType
from typing import Any

from memsafe._notices import is_importing_main

_NOTE_MARK = " memsafe-note="


class MissingGuardError(RuntimeError):
    """Workers were started while the main module was being imported."""


def refuse_while_importing() -> None:
    """Call this where a process is about to be spawned. It fails only where `multiprocessing` would."""
    if not is_importing_main():
        return
    error = MissingGuardError(_describe(traceback.extract_stack()))
    _, mark, note_path = multiprocessing.current_process().name.partition(_NOTE_MARK)
    usual_hook = sys.excepthook

    def tell_parent(kind: type[BaseException], raised: BaseException, trace: TracebackType | None) -> None:
        if isinstance(raised, MissingGuardError):
            with contextlib.suppress(OSError), open(note_path, "x", encoding="utf-8", errors="replace") as note:
                note.write(str(raised))
                return
        usual_hook(kind, raised, trace)

    if mark:
        sys.excepthook = tell_parent  # Not an exit: a program that catches the error may go on, as with stock.
    raise error


def offer_note(process: Any) -> None:
    """Tell a process that is about to start where its note goes."""
    with contextlib.suppress(OSError):  # With no folder to write in, it prints its own error.
        process.name += f"{_NOTE_MARK}{Path(tempfile.gettempdir(), f'memsafe-{secrets.token_hex(8)}')}"


def take_usual_name() -> None:
    """For a worker that has started, since its name may go into the user's logs."""
    process = multiprocessing.current_process()
    process.name = process.name.partition(_NOTE_MARK)[0]


def collect_note(process: Any) -> str:
    """What a process that has ended left, if anything. The note is removed."""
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
