"""Shows the engine a loader with the settings that `install` or `wrap` gave it, without changing its attributes."""

import inspect
from typing import Any

from torch.utils.data import DataLoader

from memsafe._lanes.spec import AutoWorkers
from memsafe._loader.options import Options

STREAM_KEEPS_WORKERS = "a stream's workers decide its shards, so it keeps those that it was given"
_STOCK_PREFETCH_FACTOR = 2


class LoaderView:
    """A proxy for a loader, in which `overrides` take the place of the attributes of the same names."""

    def __init__(self, loader: Any, overrides: dict[str, Any]) -> None:
        self.overrides: dict[str, Any] = (loader.overrides if isinstance(loader, LoaderView) else {}) | overrides
        vars(self).update(self.overrides, _loader=loader, _target_device=vars(loader).get("_target_device"))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)


def auto_settings(loader: DataLoader[Any]) -> dict[str, int]:
    """Return the loader attributes that change under `"auto"`."""
    return {
        "num_workers": AutoWorkers(max(1, loader.num_workers)),
        "prefetch_factor": loader.prefetch_factor or _STOCK_PREFETCH_FACTOR,
    }


def with_auto_workers(loader: DataLoader[Any]) -> Any:
    return LoaderView(loader, auto_settings(loader))


def with_options(loader: DataLoader[Any], options: Options) -> Any:
    """Return the loader, or a view of it, in which each option's attribute has the value that is in effect."""
    overrides = {
        name: value
        for name, value, default in zip(Options._fields, options, Options(), strict=True)
        if inspect.getattr_static(loader, name, default) is not value
    }
    return LoaderView(loader, overrides) if overrides else loader
