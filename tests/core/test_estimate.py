import pytest

from memsafe._base.text import MIB
from memsafe._core.estimate import Report, UsageEstimate
from memsafe._system.limits import ProcessUsage


def estimate_after(*reports):
    """Each report is the worker's size in MiB, its batches and how many of those failed."""
    estimate, previous = UsageEstimate(), None
    for size_mib, batches, failed in reports:
        report = Report(ProcessUsage(size_mib * MIB, size_mib * MIB), 0, batches, failed_batches=failed)
        estimate.record_report(report, previous)
        previous = report
    return estimate


@pytest.mark.parametrize(
    "reports",
    [
        [(40, 1, 0), (70, 2, 0)],
        [(40, 1, 0), (70, 3, 1)],
        [(40, 1, 0), (40, 2, 1), (70, 3, 1)],
        [(40, 1, 1), (70, 2, 1)],
    ],
)
def test_failed_batches_do_not_dilute_a_leak(reports):
    footprint = estimate_after(*reports).footprint(commit=False)
    assert (footprint.worker_bytes, footprint.growth_bytes) == (40 * MIB, 30 * MIB)


def test_a_failed_second_batch_says_nothing_about_growth():
    assert not estimate_after((40, 1, 0), (40, 2, 1)).knows_growth


def test_what_a_failed_batch_leaks_is_not_the_size_of_a_fresh_worker():
    assert estimate_after((40, 1, 0), (70, 2, 1)).worker.private_bytes == 40 * MIB


def test_what_a_failed_batch_leaks_is_planned_for_until_a_whole_batch_is_seen():
    assert estimate_after((40, 1, 0), (70, 2, 1)).footprint(commit=False).growth_bytes == 30 * MIB
    assert estimate_after((40, 1, 0), (70, 2, 1), (70, 3, 1)).footprint(commit=False).growth_bytes == 0
