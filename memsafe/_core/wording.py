"""Sentences that several of the core's errors and warnings share."""

from collections.abc import Iterable

from memsafe._base.text import count
from memsafe._core.estimate import Report
from memsafe._core.model import PoolConfig
from memsafe._core.tasks import Task
from memsafe._system.limits import Limit, binding, describe, remedy

EXACT = "With exact=True, workers are never replaced or merged: the batches could change."
_NEVER_MERGED = "The workers of an iterable dataset are never merged"
_STREAM = (
    f"{_NEVER_MERGED}, and a new one cures growth only if the dataset has a "
    "`state_dict` and a `load_state_dict` that lose nothing."
)


def why_kept(config: PoolConfig, may_restart: bool = False) -> str:
    if not config.may_replace:
        return EXACT
    return f"{_NEVER_MERGED}." if may_restart else _STREAM


def unchecked_row(config: PoolConfig, task: Task | None) -> str:
    """Return the sentence for a new worker that takes over a stream which has given no row yet."""
    if config.request.may_share or task is None or task.lane.state.can_be_checked:
        return ""
    return " It had given no row to check the new one against: if rows can be read only once, one may be lost."


def memory_state(limits: Iterable[Limit]) -> str:
    state = describe(binding(limits))
    return f"{state[0].upper()}{state[1:]}"


def memory_advice(limits: tuple[Limit, ...]) -> str:
    return f"{memory_state(limits)} now. Use a smaller batch_size or smaller samples, or {remedy(binding(limits))}."


def growth(report: Report | None) -> str:
    return f"What grew: {report.what_grew}. " if report and report.what_grew else ""


def auto_choice(workers: int) -> str:
    return f'"auto" has chosen {count(workers, "worker") if workers else "to load in this process"}'
