"""Which of this process's addresses are backed by a file or by shared memory."""

import re
from typing import NamedTuple

from memsafe._system.files import read

# Private anonymous memory has no `s` among its permissions, and its inode is 0.
_MAPPING = re.compile(rb"^(\w+)-(\w+) .w.(?:(s)|p(?= \S+ \S+ [1-9]))", re.MULTILINE)


class Mapping(NamedTuple):
    addresses: range
    is_shared: bool
    """True if a write reaches the file or other processes, and False if the mapping is copied on write."""


def writable_mappings() -> list[Mapping] | None:
    """Return the writable mappings of files and of shared memory, or None on a system that does not list them."""
    if not (text := read("/proc/self/maps")):
        return None
    return [Mapping(range(int(start, 16), int(end, 16)), bool(shared)) for start, end, shared in _MAPPING.findall(text)]
