import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from memsafe._base.text import MIB
from memsafe._system import Limit

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads the real /proc")


def write_tree(root: Path, files: dict[str, object]) -> None:
    for name, content in files.items():
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else f"{content}\n".encode())


def in_mib(limit: Limit | None) -> tuple[float, float] | None:
    """Total and headroom."""
    return None if limit is None else (limit.total_bytes / MIB, limit.headroom_bytes / MIB)


def run_python(source: str) -> str:
    """Run code in a fresh interpreter that must succeed and write no error or warning."""
    result = subprocess.run(
        [sys.executable, "-W", "error", "-c", textwrap.dedent(source)],
        cwd=Path(__file__).parents[2],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout.strip()
