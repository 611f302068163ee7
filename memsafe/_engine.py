"""Lets loaders that were pickled by memsafe 0.2 open, by standing in for the private modules that they name."""

import sys
import types
from typing import Any

from memsafe._core.model import Plan
from memsafe._loader.checkpoint import Checkpoint
from memsafe._loader.options import Options
from memsafe._loader.rebuild_detection import OptionsCarrier
from memsafe._loader.state import LoaderState
from memsafe._parity.epoch import SamplerSnapshot
from memsafe._parity.randomness import RandomState
from memsafe._parity.spec import AutoWorkers
from memsafe._runtime.reporter import PlanChange, Reporter, Stats


class _Record:
    """Takes the fields of something whose class has gone."""


_MOVED: dict[str, dict[str, Any]] = {
    "_engine.audits": {"EpochAudit": _Record},
    "_engine.checkpoint": {"Checkpoint": Checkpoint, "SavedLane": _Record},
    "_engine.epoch": {"Moment": SamplerSnapshot},
    "_engine.handoff": {"Baton": OptionsCarrier},
    "_engine.iterators": {"Memory": LoaderState},
    "_engine.journal": {"Journal": Reporter, "PlanChange": PlanChange, "Stats": Stats},
    "_engine.lanes": {"AutoWorkers": AutoWorkers},
    "_engine.randomness": {"RandomState": RandomState},
    "_engine.service": {"Options": Options},
    "_plan.gauge": {"Gauge": _Record},
    "_plan.model": {"Plan": Plan},
    "_plan.tuner": {"Tuner": _Record},
}
for _name, _members in _MOVED.items():
    vars(sys.modules.setdefault(f"memsafe.{_name}", types.ModuleType(f"memsafe.{_name}"))).update(_members)
