"""How much RAM holds compressed pages. Each reading is None where it is unknown, or nothing is compressed that way."""

import glob
import re
import subprocess
import sys

import psutil

from memsafe._system.files import kib_field_bytes, read, read_number

_ZRAM_MEMORY_USED = 2  # The column of mm_stat.
# By its image and as Task Manager shows it.
_WINDOWS_STORE_NAMES = ("MemCompression", "Memory Compression")


def compressed_bytes() -> int | None:
    if sys.platform == "linux":
        return on_linux()
    if sys.platform == "win32":
        return on_windows()
    return on_macos()


def on_linux(root: str = "") -> int | None:
    """zswap's pool and every zram device."""
    sizes = [kib_field_bytes(read(f"{root}/proc/meminfo") or b"", b"Zswap:")]
    sizes += (read_number(path, _ZRAM_MEMORY_USED) for path in glob.glob(f"{root}/sys/block/zram*/mm_stat"))
    known = [size for size in sizes if size is not None]
    return sum(known) if known else None


def on_windows() -> int | None:
    """The store is the working set of a system process."""
    try:
        for process in psutil.process_iter(["name"]):
            if process.info["name"] in _WINDOWS_STORE_NAMES:
                return int(process.memory_info().rss)
    except (psutil.Error, OSError):
        pass
    return None


def on_macos() -> int | None:
    try:
        text = subprocess.run(["/usr/bin/vm_stat"], capture_output=True, text=True, timeout=5).stdout
    except (OSError, subprocess.SubprocessError):
        return None
    return parse_vm_stat(text)


def parse_vm_stat(text: str) -> int | None:
    match = re.search(r"page size of (\d+) bytes.*Pages occupied by compressor: +(\d+)", text, re.DOTALL)
    return int(match[1]) * int(match[2]) if match else None
