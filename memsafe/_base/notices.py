"""How memsafe speaks to its user."""

import logging
import multiprocessing
import os
import sys
import warnings
from types import FrameType

logger = logging.getLogger("memsafe")
PACKAGE_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
_NOT_THE_USERS = "memsafe.", "torch.", "contextlib"
_EXPLANATION_HEAD = "memsafe:\n"
_CHAINED_EXPLANATION_HEAD = "on the error below:\n"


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
    while frame and frame.f_globals.get("__name__", "").startswith(_NOT_THE_USERS):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)


def warn_in_thread(message: str, thread_id: int) -> None:
    """Warn at the user's line in another thread, which cannot do so itself because it is blocked."""
    frame = sys._current_frames().get(thread_id) or sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(_NOT_THE_USERS):
        frame = frame.f_back
    try:
        warnings.warn_explicit(message, MemsafeWarning, frame.f_code.co_filename, frame.f_lineno)
    except MemsafeWarning:  # The user's filters made it an error, which would not reach that thread.
        logger.error(message)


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
        _chain_note(error, f"{_CHAINED_EXPLANATION_HEAD}{explanation}")


class _Note(Exception):
    __module__, __qualname__ = "memsafe", "note"


def _printed_chain(error: BaseException) -> list[BaseException]:
    """An error and those that its traceback shows above it, newest first."""
    chain: dict[int, BaseException] = {}
    link: BaseException | None = error
    while link is not None and id(link) not in chain:
        chain[id(link)] = link
        link = link.__cause__ if link.__suppress_context__ else link.__context__
    return list(chain.values())


def _chained_notes(error: BaseException) -> list[str]:
    return [str(link) for link in _printed_chain(error) if type(link) is _Note]


def _chain_note(error: BaseException, text: str) -> None:
    """Python 3.10 prints no notes, but it does print the errors that led to one. This joins them as the oldest."""
    if text not in _chained_notes(error):
        oldest = _printed_chain(error)[-1]
        oldest.__context__, oldest.__suppress_context__ = _Note(text), False


def name_sample(error: BaseException, which: str) -> None:
    """Have an error's traceback say which sample it came from. Its type and its text stay as they are."""
    add_note(error, f"this happened at {which} of the dataset")


def add_note(error: BaseException, text: str) -> None:
    """Have a line printed once with an error's traceback."""
    note = f"memsafe: {text}"
    if note in getattr(error, "__notes__", ()):
        return
    if sys.version_info >= (3, 11):
        error.add_note(note)
    else:
        _chain_note(error, text)


def is_explained(error: BaseException) -> bool:
    if any(text.startswith(_CHAINED_EXPLANATION_HEAD) for text in _chained_notes(error)):
        return True
    texts = *getattr(error, "__notes__", ()), *error.args[:1]
    return any(isinstance(text, str) and _EXPLANATION_HEAD in text for text in texts)
