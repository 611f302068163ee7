"""Sizes as users write them."""

import math
import numbers
import re

BUDGET_VARIABLE = "MEMSAFE_MEMORY_BUDGET"
_SIZE = re.compile(r"(\d+\.?\d*(?:e[+-]?\d+)?|\.\d+)\s*(%|b|bytes?|[kmgt]i?b?|)", re.IGNORECASE | re.ASCII)
_FORMS = 'a number of bytes, a size such as "2GiB" or "512 MB", or a share of the memory such as "25%"'


def parse_size_bytes(size: object, whole_bytes: int, name: str) -> int:
    """`kB` to `TB` are powers of 1,000. `KiB` to `TiB` and a bare `K` to `T`, as in Docker, are powers of 1,024."""
    if isinstance(size, bool) or not isinstance(size, str | numbers.Real):
        raise TypeError(f"{name} must be {_FORMS}, not {size!r}")
    if not isinstance(size, str):
        size_bytes = float(size)
    elif match := _SIZE.fullmatch(size.strip().replace("_", "")):
        number, unit = float(match[1]), match[2].lower()
        if unit == "%" and number > 100:
            raise ValueError(f"{name} cannot be more than 100%, but is {size!r}")
        size_bytes = number * _unit_bytes(unit, whole_bytes)
    else:
        raise ValueError(f"{name} must be {_FORMS}, not {size!r}")
    if not (math.isfinite(size_bytes) and size_bytes >= 1):
        raise ValueError(f"{name} must be at least one byte, but is {size!r}. Give {_FORMS}")
    return int(size_bytes)


def _unit_bytes(unit: str, whole_bytes: int) -> float:
    if unit == "%":
        return whole_bytes / 100
    if unit[:1] in ("", "b"):
        return 1
    return float((1000 if unit[1:] == "b" else 1024) ** ("kmgt".index(unit[0]) + 1))
