"""How Windows is set to size its page files. Their present size is in the snapshot."""

import os
import re
import shutil
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from memsafe._base.text import GIB, MIB
from memsafe._system.limits import Space

_MEMORY_MANAGEMENT = r"SYSTEM\CurrentControlSet\Control\Session Manager\Memory Management"
# `C:\pagefile.sys 1024 4096`, in MiB. Windows chooses sizes that are 0 or missing, and the drive if that is `?`.
_ENTRY = re.compile(r"(?:\\\?\?\\)?([A-Za-z?]):.*?(?: +(\d+) +(\d+))?")
_DISK_RESERVE_BYTES = 2 * GIB  # A plan must not count on filling the drive.


@dataclass(frozen=True)
class PageFiles:
    """The settings of all page files together. None means unknown."""

    system_managed: bool | None = None
    initial_bytes: int | None = None
    """The sizes that were set by hand, which hold from the next restart."""
    maximum_bytes: int | None = None
    disk_free_bytes: int | None = None
    """The room on their drives."""

    def growth_bytes(self, size_bytes: int | None) -> int:
        """How much Windows may add to page files of this size. It makes a first one only when it restarts."""
        if not (size_bytes and self.maximum_bytes and self.disk_free_bytes):
            return 0
        return max(0, min(self.maximum_bytes - size_bytes, self.disk_free_bytes - _DISK_RESERVE_BYTES))


def page_files(ram_bytes: int) -> PageFiles | None:
    """None on a system that is not Windows."""
    if sys.platform != "win32":
        return None
    import winreg

    try:
        with winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, _MEMORY_MANAGEMENT) as key:
            entries, _ = winreg.QueryValueEx(key, "PagingFiles")
    except OSError:
        return PageFiles()
    # Windows keeps a list of strings. Wine, and some tools that write the value, keep one string.
    return parse_settings(entries if isinstance(entries, list) else [str(entries)], ram_bytes, _drive_space)


def parse_settings(entries: Iterable[str], ram_bytes: int, drive_space: Callable[[str], Space]) -> PageFiles:
    managed, initial_bytes, maximum_bytes, free_sizes = False, 0, 0, []
    for entry in filter(None, map(str.strip, entries)):
        match = _ENTRY.fullmatch(entry)
        if match is None:
            return PageFiles()
        drive = drive_space(match[1])
        free_sizes.append(drive.free_bytes)
        if int(match[3] or 0):
            initial_bytes += int(match[2]) * MIB
            maximum_bytes += int(match[3]) * MIB
        else:
            managed = True
            maximum_bytes += _managed_maximum_bytes(ram_bytes, drive.total_bytes)
    disk_free_bytes = None if None in free_sizes or not free_sizes else sum(filter(None, free_sizes))
    return PageFiles(managed, initial_bytes, maximum_bytes, disk_free_bytes)


def _managed_maximum_bytes(ram_bytes: int, volume_bytes: int | None) -> int:
    """Microsoft's rule: three times RAM or 4 GiB, whichever is more, and at most an eighth of the volume."""
    most_bytes = max(3 * ram_bytes, 4 * GIB)
    return min(most_bytes, volume_bytes // 8) if volume_bytes else most_bytes


def _drive_space(letter: str) -> Space:
    drive = os.environ.get("SYSTEMDRIVE", "C:") if letter == "?" else f"{letter}:"
    try:
        usage = shutil.disk_usage(drive + "\\")
    except OSError:
        return Space()
    return Space(usage.total, usage.free)
