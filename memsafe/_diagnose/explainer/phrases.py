"""Finds a phrase however it was wrapped, boxed, quoted or capitalised.

Only a phrase's letters and digits count, and anything else may stand between them. So `CUDA error: out of memory`
also finds `CUDA_ERROR_OUT_OF_MEMORY`, and a line that was broken in the middle of a word. In a phrase, `...` skips a
short stretch, `{size}` marks where a size must follow, and a regular expression may stand between tildes.
"""

import re
import string
from dataclasses import dataclass
from functools import cached_property

_BETWEEN_LETTERS = r"[\W_]{0,200}"
_GAP = r"(?s:.{0,300}?)"
_SIZE_MARK = "{size}"
_NOT_LETTERS = bytes(code for code in range(128) if chr(code) not in string.ascii_letters)
_LOWER_CASE = bytes.maketrans(string.ascii_uppercase.encode(), string.ascii_lowercase.encode())
_SPACING = re.compile(r"[\s|\u2500-\u257f]+")
_SIZE = re.compile(r"(\d{1,24}(?:\.\d{0,9})?(?:e\+\d\d)?)(?:([KMGTPE])i?B)?", re.IGNORECASE | re.ASCII)


def letters_of(text: str) -> bytes:
    """The ASCII letters of a text, in lower case. Searching these is many times faster than a regular expression."""
    return text.encode("ascii", "ignore").translate(_LOWER_CASE, _NOT_LETTERS)


def unwrapped(text: str) -> str:
    """A text without spaces, line breaks and the sides of boxes."""
    return _SPACING.sub("", text)


def leading_size_bytes(text: str) -> int | None:
    """The size that a text starts with. Units are binary, as torch means them even where it writes `GB`."""
    match = _SIZE.match(unwrapped(text))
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

    def may_be_in(self, text: str, letters: bytes) -> bool:
        """A quick look, which spares most phrases from being compiled at all."""
        foreign, runs = self._clues
        return foreign in text and all(run in letters for run in runs)

    @cached_property
    def pattern(self) -> re.Pattern[str]:
        """Its group `size`, if it has one, is empty and stands where the size starts."""
        pattern = "".join(map(_part_pattern, self._parts))
        # Not a part of a longer name, such as that of a setting, nor of a longer number.
        end = r"(?!\d)" if self.source[-1].isdigit() else "(?!_)" if self.source[-1].isalpha() else ""
        return re.compile(f"(?<!_){pattern}{end}", re.IGNORECASE | re.MULTILINE)

    @cached_property
    def _parts(self) -> list[str]:
        return re.split(r"(~.*?~|\.\.\.|\{size\})", self.source)

    @cached_property
    def _clues(self) -> tuple[str, list[bytes]]:
        """One character that is not ASCII, if the phrase has any, and its runs of letters, longest first."""
        words = self._parts[::2]
        foreign = [character for character in "".join(words) if not character.isascii()]
        return "".join(foreign[-1:]), sorted(map(letters_of, words), key=len, reverse=True)


def _part_pattern(part: str) -> str:
    if part == "...":
        return _GAP
    if part == _SIZE_MARK:
        return _BETWEEN_LETTERS + r"(?P<size>)(?=\d)"
    if part.startswith("~"):
        return part.strip("~")
    return _BETWEEN_LETTERS.join(filter(str.isalnum, part))
