"""Looks for every sign in a stream of text, in one pass and in constant memory."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache

from memsafe._tools.explainer.phrases import Haystack, leading_size_bytes
from memsafe._tools.explainer.signs import SIGNS, Rank, Sign

CONTEXT_LENGTH = 8192
"""How much text is kept on each side of a sign. No phrase is longer."""
_HEAD_LENGTH, _SIZE_LENGTH, _EVIDENCE_LENGTH = 160, 400, 240

_UP_TO_MESSAGE = re.compile(r".*(?:Error|Exception): ?")
# A traceback shows source code, help texts speak of errors that might come, and an explanation names its kind.
_ONLY_SPEAKS_OF_IT = re.compile(
    r"""(?<!\S)(?:raise|except|assert|[Ii]f(?!\ __name__)|elif|[Aa]void|[Pp]revent|[Ii]n\ case|\#)\s
      | \b(?:print|isinstance)\( | ^kind\ +$
      | ^[\W\d]*\ \ [fr]?["'][^"':]*$  # A string on a line of its own.""",
    re.VERBOSE,
)
_WARNS = re.compile(r"Warning\b|(?<!NCCL )\bWARN(?:ING)?\b")  # NCCL has no higher level for its errors.


@dataclass(frozen=True)
class Sighting:
    sign: Sign
    rank: Rank
    """The sign's own, unless it stands in a warning."""
    position: int
    line: int
    evidence: str
    size_bytes: int | None
    before: str
    after: str
    """The text from the sign's start on."""


@dataclass(frozen=True)
class _Window:
    """A stretch of the stream. Only signs that start in `text[start:end]` are its own; the rest is their context."""

    text: str
    start: int
    end: int
    position: int
    newlines_before: int


def scan(pieces: Iterable[str]) -> list[Sighting]:
    """For each sign that is there, the first report of it, or else its last mention."""
    found: dict[Sign, Sighting] = {}
    for window in _windows(pieces):
        haystack = Haystack(window.text)
        for sign in SIGNS:
            settled = sign in found and found[sign].rank > Rank.MENTION
            if not settled and sign.phrase.may_be_in(haystack) and (sighting := _look(sign, window)):
                found[sign] = sighting
    return list(found.values())


def _windows(pieces: Iterable[str]) -> Iterator[_Window]:
    text, start, position, newlines = "", 0, 0, 0
    for piece in pieces:
        text += piece
        if len(text) > 4 * CONTEXT_LENGTH:
            yield _Window(text, start, len(text) - CONTEXT_LENGTH, position, newlines)
            dropped = len(text) - 2 * CONTEXT_LENGTH
            position, newlines = position + dropped, newlines + text.count("\n", 0, dropped)
            text, start = text[dropped:], CONTEXT_LENGTH
    yield _Window(text, start, len(text), position, newlines)


def _look(sign: Sign, window: _Window) -> Sighting | None:
    mention = None
    for match in sign.phrase.pattern.finditer(window.text, window.start):
        if match.start() >= window.end:
            break
        most = _highest_rank_after(_line_head(window.text, match.start()))
        if most is None:
            continue
        if min(most, sign.rank) > Rank.MENTION:
            return _sighting(sign, sign.rank, match, window)
        mention = match
    return mention and _sighting(sign, Rank.MENTION, mention, window)


@lru_cache(maxsize=256)  # A log may repeat one line a million times.
def _highest_rank_after(head: str) -> Rank | None:
    """What a sign can count for, given the start of its line. None if it is no report of a failure at all."""
    if named := _UP_TO_MESSAGE.match(head):  # What stands before an exception's name is no part of its message.
        head = head[named.end() :]
    if _ONLY_SPEAKS_OF_IT.search(head):
        return None
    return Rank.MENTION if _WARNS.search(head) else Rank.CAUSE


def _line_head(text: str, place: int) -> str:
    return text[max(0, place - _HEAD_LENGTH) : place].rpartition("\n")[2].rpartition("\r")[2]


def _sighting(sign: Sign, rank: Rank, match: re.Match[str], window: _Window) -> Sighting:
    text, start = window.text, match.start()
    size_bytes = None
    if sign.phrase.has_size:
        # Old versions of torch round a small request down to 0GB.
        size_bytes = leading_size_bytes(text[match.start("size") : match.start("size") + _SIZE_LENGTH]) or None
    rest_of_line = text[match.end() : match.end() + _EVIDENCE_LENGTH].partition("\n")[0].partition("\r")[0]
    return Sighting(
        sign,
        rank,
        position=window.position + start,
        line=window.newlines_before + text.count("\n", 0, start),
        evidence=quote(_line_head(text, start)[-_EVIDENCE_LENGTH // 2 :] + match[0] + rest_of_line),
        size_bytes=size_bytes,
        before=text[max(0, start - CONTEXT_LENGTH) : start],
        after=text[start : start + CONTEXT_LENGTH],
    )


def quote(text: str) -> str:
    """A log's words as one short line that cannot steer a terminal."""
    visible = (character if character.isprintable() and character != "\u2502" else " " for character in text)
    line = " ".join("".join(visible).split())
    return line if len(line) <= _EVIDENCE_LENGTH else line[:_EVIDENCE_LENGTH].rsplit(" ", 1)[0] + " ..."
