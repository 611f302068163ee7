"""What `memsafe run` has each Python that it starts run first, by putting this folder on `PYTHONPATH`.

That reaches the ranks that a launcher starts too. torch is not imported here, since the script may yet set the
variables that it reads: `install` waits for the script's own import.
"""

from __future__ import annotations  # The script may start a tool that runs on an older Python.

import atexit
import importlib.util
import json
import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

_FOLDER = os.path.dirname(os.path.abspath(__file__))
_PACKAGE_FOLDER = os.path.dirname(os.path.dirname(_FOLDER))
_OPTIONS = os.environ.get("_MEMSAFE_RUN_OPTIONS", "{}")  # Now, since the script may clear its environment.


class _AfterTorch:
    """An import hook that installs memsafe once torch has been imported, and no module of memsafe is half way."""

    def __init__(self) -> None:
        self._open_imports = 0

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != "torch" and not name.startswith("memsafe."):
            return None
        later = [finder for finder in sys.meta_path[sys.meta_path.index(self) + 1 :] if hasattr(finder, "find_spec")]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec and spec.loader:
            self._follow(spec.loader)
        return spec

    def _follow(self, loader: Any) -> None:
        execute = loader.exec_module

        def execute_then_install(module: ModuleType) -> None:
            vars(loader).pop("exec_module", None)
            self._open_imports += 1
            try:
                execute(module)
            finally:
                self._open_imports -= 1
            if not self._open_imports and "torch.utils.data" in sys.modules and self in sys.meta_path:
                sys.meta_path.remove(self)
                _install()

        loader.exec_module = execute_then_install


def _memsafe() -> Any:
    """The memsafe that this file belongs to, even if it is not on this Python's path."""
    if "memsafe" not in sys.modules:
        spec = PathFinder.find_spec("memsafe", [os.path.dirname(_PACKAGE_FOLDER)])
        assert spec and spec.loader
        spec.loader.exec_module(sys.modules.setdefault("memsafe", importlib.util.module_from_spec(spec)))
    return sys.modules["memsafe"]


def _install() -> None:
    try:
        options = json.loads(_OPTIONS)
        profiles = options.pop("profile", False)
        _memsafe().install(**options)
        from memsafe._integrations import summary

        summary.print_at_exit(profiles=profiles)
    except Exception as error:  # The script may have started another environment's Python, which must still work.
        print(f"memsafe run: loaders are not protected in {sys.executable}: {error!r}", file=sys.stderr)


def _explain_last_error() -> None:
    """Python keeps the error that ended the program, whichever hook printed it."""
    error = getattr(sys, "last_value", None)
    # A worker's parent reports for it, and at a prompt the error did not end the program.
    is_worker = "--multiprocessing-fork" in getattr(sys, "orig_argv", ())
    if not isinstance(error, Exception) or is_worker or hasattr(sys, "ps1"):
        return
    try:
        _memsafe()
        from memsafe._tools.ending import explain_error
    except Exception:  # No memory is left, or memsafe cannot run on this Python.
        return
    explain_error(error)


def _run_hidden_sitecustomize() -> None:
    sys.path[:] = [entry for entry in sys.path if os.path.normcase(entry) != os.path.normcase(_FOLDER)]
    spec = PathFinder.find_spec("sitecustomize")
    if spec and spec.loader:
        sys.modules["sitecustomize"] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _AfterTorch())
    atexit.register(_explain_last_error)
    _run_hidden_sitecustomize()
