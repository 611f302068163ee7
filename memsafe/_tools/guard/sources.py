"""Finding scripts, and reading them as Python does."""

import ast
import errno
import os
import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.util import decode_source
from pathlib import Path

_SUFFIXES = (".py", ".pyw")
_INSTALLED_FOLDERS = {"site-packages", "dist-packages", "node_modules", "__pycache__", "__pypackages__"}
_ENVIRONMENT_MARKERS = ("pyvenv.cfg", "conda-meta")
_MOST_MIB = 4
_TREE_BYTES_PER_BYTE = 1000  # At most, while it is parsed.


class UnreadableError(Exception):
    def __init__(self, reason: str, line: int = 1, column: int = 1) -> None:
        super().__init__(reason)
        self.line, self.column = line, column


@dataclass(frozen=True)
class Source:
    path: Path
    content: bytes
    text: str
    """Decoded, with every line ending as a line feed."""
    tree: ast.Module


def read(path: Path) -> Source:
    if path.suffix == ".ipynb":
        raise UnreadableError("is a notebook, which workers do not import. Export it as a script to check that.")
    try:
        return parse(path, read_bytes(path))
    except OSError as error:
        raise UnreadableError(f"cannot be read: {error.strerror}") from error


def read_bytes(path: Path) -> bytes:
    with path.open("rb") as file:
        content = file.read(_MOST_MIB * 2**20 + 1)  # A pipe or a device has no size to ask for.
    if len(content) > _MOST_MIB * 2**20:
        raise UnreadableError(
            f"is larger than {_MOST_MIB} MiB, the most that is checked. Move its data to a file of another kind, or "
            "name only the scripts."
        )
    return content


def parse(path: Path, content: bytes) -> Source:
    if content.startswith((b"\xff\xfe", b"\xfe\xff")):
        raise UnreadableError("does not parse: Python cannot run a file in UTF-16. Save it as UTF-8.")
    try:
        text = decode_source(re.sub(rb"\r\n?", b"\n", content))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Such as an invalid escape: not this checker's business.
            return Source(path, content, text, ast.parse(text))
    except SyntaxError as error:
        line, column = max(error.lineno or 1, 1), max(error.offset or 1, 1)
        raise UnreadableError(f"does not parse: {error.msg}", line, column) from error
    except UnicodeDecodeError as error:
        reason = f"does not parse: it is not valid {error.encoding}. Save it as UTF-8, or declare its encoding."
        raise UnreadableError(reason, content.count(b"\n", 0, error.start) + 1) from error
    except (ValueError, LookupError, RecursionError) as error:
        raise UnreadableError(f"does not parse: {error}") from error
    except MemoryError as error:
        # The parser raises this too when its own stack is full. If there is no room for a tree, this call raises again.
        bytes(len(content) * _TREE_BYTES_PER_BYTE)
        raise UnreadableError("does not parse: it is nested too deeply") from error


def scripts_in(path: Path) -> list[Path]:
    """The file itself, or the Python files under a folder, without hidden folders and environments."""
    if not path.exists():
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(path))
    return sorted(_walk(path)) if path.is_dir() else [path]


def _walk(root: Path) -> Iterator[Path]:
    unlisted: list[OSError] = []
    for folder, subfolders, names in os.walk(root, onerror=unlisted.append):
        subfolders[:] = [name for name in subfolders if not _is_skipped(Path(folder, name))]
        files = (Path(folder, name) for name in names if name.lower().endswith(_SUFFIXES))
        yield from filter(os.path.isfile, files)  # Not a broken link, nor a pipe that would block.
    yield from (Path(error.filename) for error in unlisted)  # Reading it fails too, and is reported.


def _is_skipped(folder: Path) -> bool:
    is_environment = any(os.path.exists(folder / marker) for marker in _ENVIRONMENT_MARKERS)
    return is_environment or folder.name.startswith(".") or folder.name in _INSTALLED_FOLDERS
