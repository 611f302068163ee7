"""How memsafe speaks to its user."""

import logging
import multiprocessing
import os
import sys
import warnings
from types import FrameType

logger = logging.getLogger("memsafe")
PACKAGE_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
_EXPLANATION_HEAD = "memsafe:\n"


class MemsafeWarning(UserWarning):
    """memsafe lowered something that matters, or saw a likely mistake."""

    __module__ = "memsafe"


def is_importing_main() -> bool:
    """Whether this is a spawned process that is still importing the main module."""
    return getattr(multiprocessing.current_process(), "_inheriting", False)


def warn(message: str, category: type[Warning] = MemsafeWarning) -> None:
    """Warn at the user's line, however deep in memsafe the cause was found."""
    if is_importing_main():
        return  # The parent has said this.
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame and frame.f_globals.get("__name__", "").startswith(("memsafe.", "torch.utils.data.")):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)


def attach(error: BaseException, explanation: str) -> None:
    """Have an explanation printed under an error's traceback."""
    note = f"{_EXPLANATION_HEAD}{explanation}"
    if sys.version_info >= (3, 11):
        error.add_note(note)
        return
    # Python 3.10 prints no notes, so the text must join the message where that is safe.
    if type(error).__str__ is BaseException.__str__ and [type(each) for each in error.args] in ([], [str]):
        error.args = ("\n".join([*error.args, note]),)
    else:
        vars(error).setdefault("__notes__", []).append(note)


class _SampleNote(Exception):
    __module__, __qualname__ = "memsafe", "note"


def name_sample(error: BaseException, which: str) -> None:
    """Have an error's traceback say which sample it came from. Its type and its text stay as they are."""
    note = f"memsafe: this happened at {which} of the dataset"
    if note in getattr(error, "__notes__", ()):
        return
    if sys.version_info >= (3, 11):
        error.add_note(note)
    elif not (error.__cause__ or error.__context__):  # Python 3.10 prints no notes, but it does print a context.
        error.__context__ = _SampleNote(note.removeprefix("memsafe: "))


def is_explained(error: BaseException) -> bool:
    texts = *getattr(error, "__notes__", ()), *error.args[:1]
    return any(isinstance(text, str) and _EXPLANATION_HEAD in text for text in texts)
