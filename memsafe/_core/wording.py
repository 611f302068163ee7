"""Sentences that several of the core's errors and warnings share."""

from collections.abc import Iterable

from memsafe._core.estimate import Report
from memsafe._core.model import PoolConfig
from memsafe._system.limits import Limit, binding, describe, remedy

EXACT = "With exact=True, workers are never replaced or merged: the batches could change."
_STREAM = (
    "The workers of an iterable dataset are never merged, and a new one cures growth only if the dataset has a "
    "`state_dict` and a `load_state_dict` that lose nothing."
)


def why_kept(config: PoolConfig) -> str:
    return _STREAM if config.may_replace else EXACT


def memory_state(limits: Iterable[Limit]) -> str:
    state = describe(binding(limits))
    return f"{state[0].upper()}{state[1:]}"


def memory_advice(limits: tuple[Limit, ...]) -> str:
    return f"{memory_state(limits)} now. Use a smaller batch_size or smaller samples, or {remedy(binding(limits))}."


def growth(report: Report | None) -> str:
    return f"What grew: {report.what_grew}. " if report and report.what_grew else ""
