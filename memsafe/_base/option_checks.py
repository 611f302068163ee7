"""Which values the loader's own options take. It imports no torch, so that `memsafe run` can check its flags."""

import math
import numbers
from typing import Any

from memsafe._base.sizes import parse_size_bytes
from memsafe._base.text import GIB

MAX_FETCH_CONCURRENCY = 1024
_ACTOR_AMOUNTS, _ACTOR_DICTS = ("num_cpus", "num_gpus", "memory"), ("resources", "label_selector", "runtime_env")


def check_option(name: str, value: Any, label: str = "") -> None:
    """`label` is what the user wrote, if that was not the argument's name."""
    label = label or name
    if name == "exact" and not isinstance(value, bool | None):
        raise TypeError(f"{label} must be True, False or None, not {value!r}")
    if name == "even_ranks" and not isinstance(value, bool):
        raise TypeError(f"{label} must be True or False, not {value!r}")
    if name == "stream_resume" and value not in ("auto", "replay"):
        raise ValueError(f'{label} must be "auto" or "replay", not {value!r}')
    if name == "on_error" and value not in ("raise", "replace"):
        why = ". Samples are never skipped, since a short batch would stall other ranks" * (value == "skip")
        raise ValueError(f'{label} must be "raise" or "replace", not {value!r}{why}')
    if value is None:
        return
    if name == "memory_budget":
        parse_size_bytes(value, GIB, label)
    elif name == "sample_timeout":
        _check_number(label, value, numbers.Real, "a positive number of seconds")
        if not 0 < value < math.inf:
            raise ValueError(f"{label} must be a positive number of seconds, not {value}")
    elif name == "outage_timeout":
        _check_number(label, value, numbers.Real, "a number of seconds")
        if not value >= 0:
            raise ValueError(f"{label} must be 0 or more seconds, not {value}")
    elif name == "max_bad_samples":
        _check_number(label, value, numbers.Integral, "a number of samples")
        if value < 0:
            raise ValueError(f"{label} cannot be negative, but is {value}")
    elif name == "fetch_concurrency" and value != "auto":
        expected = f'a whole number from 1 to {MAX_FETCH_CONCURRENCY}, or "auto"'
        _check_number(label, value, numbers.Integral, expected)
        if not 1 <= value <= MAX_FETCH_CONCURRENCY:
            raise ValueError(f"{label} must be {expected}, not {value}")
    elif name == "executor" and value not in ("local", "ray"):
        raise ValueError(f'{label} must be "local" or "ray", not {value!r}')
    elif name == "ray_actor_options":
        _check_actor_options(label, value)
    elif name == "num_workers" and value != "auto":
        raise ValueError(f'{label} can only be "auto" here, not {value!r}. Give a number where the loader is built')


def _check_actor_options(label: str, options: Any) -> None:
    if not isinstance(options, dict):
        raise TypeError(f'{label} must be a dict such as {{"num_cpus": 2}}, not {options!r}')
    for key, value in options.items():
        where = f"{label}[{key!r}]"
        if key in _ACTOR_AMOUNTS:
            _check_amount(where, value)
        elif key not in _ACTOR_DICTS:
            known = ", ".join(_ACTOR_AMOUNTS + _ACTOR_DICTS)
            raise ValueError(f"{label} takes {known}, but not {key!r}. memsafe starts and replaces the actors itself")
        elif not isinstance(value, dict):
            raise TypeError(f"{where} must be a dict, not {value!r}")
    for resource, amount in options.get("resources", {}).items():
        _check_amount(f"{label}['resources'][{resource!r}]", amount)
    if not all(isinstance(condition, str) for condition in options.get("label_selector", {}).values()):
        raise TypeError(f"{label}['label_selector'] must have strings as its values, not {options['label_selector']}")


def _check_amount(label: str, value: Any) -> None:
    _check_number(label, value, numbers.Real, "a number")
    if not 0 <= value < math.inf:
        raise ValueError(f"{label} must be zero or more, not {value}")


def _check_number(label: str, value: object, kind: type, expected: str) -> None:
    if isinstance(value, bool) or not isinstance(value, kind):
        raise (ValueError if isinstance(value, str) else TypeError)(f"{label} must be {expected}, not {value!r}")
