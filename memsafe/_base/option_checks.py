"""Which values the loader's own options take. It imports no torch, so that `memsafe run` can check its flags."""

import math
import numbers
from typing import Any

from memsafe._base.sizes import parse_size_bytes
from memsafe._base.text import GIB

MAX_FETCH_CONCURRENCY = 1024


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
    elif name == "num_workers" and value != "auto":
        raise ValueError(f'{label} can only be "auto" here, not {value!r}. Give a number where the loader is built')


def _check_number(label: str, value: object, kind: type, expected: str) -> None:
    if isinstance(value, bool) or not isinstance(value, kind):
        raise (ValueError if isinstance(value, str) else TypeError)(f"{label} must be {expected}, not {value!r}")
