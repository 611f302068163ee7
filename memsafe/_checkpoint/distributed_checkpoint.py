"""Keeps each rank's own state in a checkpoint of `torch.distributed.checkpoint`.

That package takes equal keys for equal values, and stores one rank's. So while it saves, each rank repeats its state
under a key of its own. A missing key fails a load, so a rank asks for its key only if the checkpoint has it.
"""

import contextlib
import sys
from types import FrameType
from typing import Any

from memsafe._checkpoint import checkpoint

_SAVER, _LOADER = (f"torch.distributed.checkpoint.state_dict_{name}" for name in ("saver", "loader"))


def with_own_copy(state: dict[str, Any]) -> dict[str, Any]:
    if (key := checkpoint.own_key()) is None or _SAVER not in sys.modules:
        return state
    frame: FrameType | None = sys._getframe()
    while frame:
        module = frame.f_globals.get("__name__")
        if module == _SAVER or (module == _LOADER and _has_key(frame.f_locals.get("storage_reader"), key)):
            return state | {key: state[checkpoint.CONTENTS]}
        frame = frame.f_back
    return state


def _has_key(storage_reader: Any, key: str) -> bool:
    with contextlib.suppress(Exception):  # The load itself will say what is wrong with the files.
        return any(name.endswith(f".{key}") for name in storage_reader.read_metadata().state_dict_metadata)
    return False
