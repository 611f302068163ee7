"""A PyTorch DataLoader that gives the same batches, faster, without running out of memory."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

if _TYPE_CHECKING:
    from memsafe._base.errors import MemoryLimitError
    from memsafe._base.notices import MemsafeWarning
    from memsafe._dataloader import DataLoader, SafeDataLoader
    from memsafe._integrations.installing import install, uninstall
    from memsafe._integrations.wrapping import wrap
    from memsafe._loader.history import loader_stats
    from memsafe._shared_list import SharedList
    from memsafe._system import snapshot
    from memsafe._tools.estimate import find_batch_size, tensor_budget
    from memsafe._tools.explainer import explain
    from memsafe._tools.guard import check_main_guard
    from memsafe._tools.monitor import Monitor
    from memsafe._tools.profile import profile
    from memsafe._tools.recommend import recommend

__version__ = "0.4.0"
__all__ = [
    "DataLoader",
    "MemoryLimitError",
    "MemsafeWarning",
    "Monitor",
    "SafeDataLoader",
    "SharedList",
    "check_main_guard",
    "explain",
    "find_batch_size",
    "install",
    "loader_stats",
    "profile",
    "recommend",
    "snapshot",
    "tensor_budget",
    "uninstall",
    "wrap",
]

# Imported on first use, so that `import memsafe` does not pay for torch.
_HOMES = {
    "DataLoader": "_dataloader",
    "MemoryLimitError": "_base.errors",
    "MemsafeWarning": "_base.notices",
    "Monitor": "_tools.monitor",
    "SafeDataLoader": "_dataloader",
    "SharedList": "_shared_list",
    "check_main_guard": "_tools.guard",
    "explain": "_tools.explainer",
    "find_batch_size": "_tools.estimate",
    "install": "_integrations.installing",
    "loader_stats": "_loader.history",
    "profile": "_tools.profile",
    "recommend": "_tools.recommend",
    "snapshot": "_system",
    "tensor_budget": "_tools.estimate",
    "uninstall": "_integrations.installing",
    "wrap": "_integrations.wrapping",
}

if not _TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'memsafe' has no attribute {name!r}")
        value = globals()[name] = getattr(_import_module(f"memsafe.{_HOMES[name]}"), name)
        return value

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
