"""Applies `num_workers="auto"` to a loader that was built with a number, for `install` and `wrap`."""

from typing import Any

from torch.utils.data import DataLoader

from memsafe._lanes.spec import AutoWorkers

STREAM_KEEPS_WORKERS = "a stream's workers decide its shards, so it keeps those that it was given"
_STOCK_PREFETCH_FACTOR = 2


def auto_settings(loader: DataLoader[Any]) -> dict[str, int]:
    """Return the loader attributes that change under `"auto"`."""
    return {
        "num_workers": AutoWorkers(max(1, loader.num_workers)),
        "prefetch_factor": loader.prefetch_factor or _STOCK_PREFETCH_FACTOR,
    }


class AutoView:
    """A proxy that shows the engine a loader with `"auto"` settings, without changing the loader's attributes."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        vars(self).update(auto_settings(loader), _loader=loader)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)
