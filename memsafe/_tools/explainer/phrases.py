"""Finds a phrase however it was wrapped, boxed, quoted or capitalised.

Only a phrase's letters and digits count, and anything else may stand between them. So `CUDA error: out of memory`
also finds `CUDA_ERROR_OUT_OF_MEMORY`, and a line that was broken in the middle of a word. In a phrase, `...` skips a
short stretch and `{size}` marks where a size must follow. Text between backticks must stand exactly so, and text
between tildes is a regular expression.
"""

import re
import string
from dataclasses import dataclass
from functools import cache, cached_property

_BETWEEN_LETTERS = r"[\W_]{0,200}"
_GAP = r"(?s:.{0,300}?)"
_SIZE_MARK = "{size}"
_NOT_LETTERS = bytes(code for code in range(128) if chr(code) not in string.ascii_letters)
_LOWER_CASE = bytes.maketrans(string.ascii_uppercase.encode(), string.ascii_lowercase.encode())
_SPACING = re.compile(r"[\s|\u2500-\u257f]+")
_THOUSANDS_COMMA = re.compile(r",(?=\d{3})")
_SIZE = re.compile(r"(\d{1,24}(?:\.\d{0,9})?(?:e\+\d\d)?)(?:([KMGTPE])i?B)?", re.IGNORECASE | re.ASCII)


class Haystack:
    """A text, prepared so that hundreds of phrases can be ruled out in less time than one regular expression takes."""

    def __init__(self, text: str) -> None:
        self.text = text
        self._letters = _letters_of(text)
        self._fours = _fours_of(self._letters)

    def has(self, letters: bytes) -> bool:
        # Wherever the letters are, one of the four ways to cut them into fours falls in step with the text's.
        return any(map(self._fours.issuperset, _cuts_of(letters))) and letters in self._letters


def _letters_of(text: str) -> bytes:
    """The ASCII letters of a text, in lower case."""
    return text.encode("ascii", "ignore").translate(_LOWER_CASE, _NOT_LETTERS)


def _fours_of(letters: bytes) -> frozenset[int]:
    return frozenset(memoryview(letters)[: len(letters) // 4 * 4].cast("I"))


@cache
def _cuts_of(letters: bytes) -> list[frozenset[int]]:
    return [_fours_of(letters[skipped:]) for skipped in range(4)]


def unwrapped(text: str) -> str:
    """A text without spaces, line breaks and the sides of boxes."""
    return _SPACING.sub("", text)


def leading_size_bytes(text: str) -> int | None:
    """The size that a text starts with. Units are binary, as torch means them even where it writes `GB`."""
    match = _SIZE.match(_THOUSANDS_COMMA.sub("", unwrapped(text)))
    if match is None:
        return None
    power = "KMGTPE".index(match[2].upper()) + 1 if match[2] else 0
    return int(match[1]) << 10 * power if match[1].isdigit() else int(float(match[1]) * 1024**power)


@dataclass(frozen=True)
class Phrase:
    source: str

    @property
    def has_size(self) -> bool:
        return _SIZE_MARK in self.source

    def may_be_in(self, haystack: Haystack) -> bool:
        """A quick look, which spares most phrases from being compiled at all."""
        runs, exact = self._clues
        return all(map(haystack.has, runs)) and all(clue in haystack.text for clue in exact)

    @cached_property
    def pattern(self) -> re.Pattern[str]:
        """Its group `size`, if it has one, is empty and stands where the size starts."""
        pattern = "".join(map(_part_pattern, self._parts))
        # Not a part of a longer name, such as that of a setting, nor of a longer number.
        end = r"(?!\d)" if self.source[-1].isdigit() else "(?!_)" if self.source[-1].isalpha() else ""
        return re.compile(f"(?<!_){pattern}{end}", re.IGNORECASE | re.MULTILINE)

    @cached_property
    def _parts(self) -> list[str]:
        return re.split(r"(~.*?~|`.*?`|\.\.\.|\{size\})", self.source)

    @cached_property
    def _clues(self) -> tuple[list[bytes], list[str]]:
        """The runs of letters that a match holds, longest first, and what it holds exactly as it is written."""
        words = self._parts[::2]
        foreign = [character for character in "".join(words) if not character.isascii()]
        exact = [part.strip("`") for part in self._parts if part.startswith("`")]
        return sorted(filter(None, map(_letters_of, words)), key=len, reverse=True), exact + foreign[-1:]


def _part_pattern(part: str) -> str:
    if part == "...":
        return _GAP
    if part == _SIZE_MARK:
        return _BETWEEN_LETTERS + r"(?P<size>)(?=\d)"
    if part.startswith("`"):
        return f"(?-i:{re.escape(part.strip('`'))})"
    if part.startswith("~"):
        return part.strip("~")
    return _BETWEEN_LETTERS.join(filter(str.isalnum, part))
