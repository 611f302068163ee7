"""Turns files, texts and exceptions into one stream of plain text, in pieces of bounded size."""

import codecs
import itertools
import json
import re
import traceback
from collections.abc import Iterable, Iterator
from typing import BinaryIO

PIECE_LENGTH = 1 << 18
_LONGEST_HELD_LINE = 4096
_LONGEST_COLOUR_CODE = 64
_FRAMES_SHOWN = 6

# Also as they look in JSON, in a repr, and in a viewer that shows the escape character.
_COLOUR_CODES = tuple(
    re.compile(re.escape(escape) + r"\[[0-9;:?]{0,48}[A-Za-z]")
    for escape in ("\x1b", r"\u001b", r"\x1b", "^[", "\u2190", "\ufffd", "#033")
)
# What launchers and log collectors put before each line, and so in the middle of a message that was wrapped.
_LINE_PREFIXES = re.compile(
    r"""\n(?:(?:
        \[(?:rank|default)\ ?\d+\]:?                                                  # torchrun
      | \[?\d{4}-\d\d-\d\d[T\ ]\d\d:\d\d:\d\d[.,\d]{0,10}(?:Z|\+\d\d:?\d\d)?\]?
        (?:\ std(?:err|out)\ [FP])?                                                   # Docker, Kubernetes, CI
      | \ {0,3}\d{1,4}:(?=\ )                                                         # srun --label
      | \(\w{1,40}\ pid=\d+[^)\n]{0,40}\)                                             # Ray
      | [a-z][\w.-]{0,40}\ {1,20}\|                                                   # docker compose
    )\ ?){1,4}""",
    re.VERBOSE | re.ASCII,
)


def decode(file: BinaryIO) -> Iterator[str]:
    head = file.read(4)
    # A log that was rotated while open starts with NULs, and they are not UTF-32.
    encoding = json.detect_encoding(head if any(head[:2]) else b"")
    blocks = itertools.chain([head], iter(lambda: file.read(PIECE_LENGTH), b""))
    return codecs.iterdecode(blocks, encoding, errors="replace")


def slices(text: str) -> Iterator[str]:
    return (text[start : start + PIECE_LENGTH] for start in range(0, len(text), PIECE_LENGTH))


def render(error: BaseException) -> Iterator[str]:
    """An exception and those that led to it, oldest first, much as Python prints them."""
    for link in reversed(_chain(error)):
        yield "Traceback (most recent call last):\n"
        try:
            yield from traceback.format_tb(link.__traceback__, limit=-_FRAMES_SHOWN)
            message = str(link)
        except Exception:  # A broken __str__, or no memory to read the source with.
            message = ""
        name = f"{type(link).__module__}.{type(link).__name__}".removeprefix("builtins.")
        yield from slices(f"{name}: {message}\n" if message else f"{name}\n")
        if isinstance(link, MemoryError):  # A subclass may have any name.
            yield "MemoryError\n"


def _chain(error: BaseException) -> list[BaseException]:
    """Newest first, with the members of exception groups."""
    found: dict[int, BaseException] = {}
    waiting: list[BaseException | None] = [error]
    while waiting:
        link = waiting.pop()
        if link is None or id(link) in found:
            continue
        found[id(link)] = link
        waiting.append(link.__cause__ if link.__suppress_context__ else link.__context__)
        # By name, since Python 3.10 has the class only as a backport.
        if any(base.__name__ == "BaseExceptionGroup" for base in type(link).__mro__):
            waiting.extend(getattr(link, "exceptions", ()))
    return list(found.values())


def tidy(pieces: Iterable[str]) -> Iterator[str]:
    """The text after one added newline, without colour codes and line prefixes. Every line keeps its number."""
    held = "\n"
    for piece in pieces:
        # PowerShell's `>>` appends UTF-16 to a file in any encoding. Without its NULs, that is readable.
        text = held + piece.replace("\0", "")
        cut = _safe_cut(text)
        held = text[cut:]
        yield _undecorated(text[:cut])
    yield _undecorated(held)


def _safe_cut(text: str) -> int:
    """A place near the end that splits no prefix and no colour code."""
    for mark, reach in (("\n", _LONGEST_HELD_LINE), ("\x1b", _LONGEST_COLOUR_CODE)):
        if (place := text.rfind(mark, -reach)) >= 0:
            return place
    return len(text)


def _undecorated(text: str) -> str:
    for colour_code in _COLOUR_CODES:
        text = colour_code.sub("", text)
    return _LINE_PREFIXES.sub("\n", text)
