"""What memsafe adds to an error is printed with it, also on a Python that prints no notes."""

import traceback

import pytest

from memsafe._base import notices


def plain():
    raise ValueError("bad row")


def with_errno():
    raise FileNotFoundError(2, "No such file", "row.jpg")


def while_handling():
    try:
        with_errno()
    except OSError:
        plain()


def from_another():
    raise KeyError("row") from ValueError("bad row")


def from_none():
    try:
        raise LookupError("".join(reversed("neddih")))
    except LookupError:
        raise KeyError("row") from None


@pytest.mark.parametrize("fail", [plain, with_errno, while_handling, from_another, from_none])
def test_the_sample_and_the_explanation_join_all_that_was_printed(fail):
    with pytest.raises((ValueError, OSError, KeyError)) as caught:
        fail()
    error = caught.value
    before = "".join(traceback.format_exception(error)).splitlines()
    for _ in range(2):
        notices.name_sample(error, "index 517")
    notices.attach(error, "Raise the limit.")
    after = "".join(traceback.format_exception(error))
    assert after.count("index 517") == after.count("Raise the limit.") == 1 and notices.is_explained(error)
    assert set(before) <= set(after.splitlines()) and "hidden" not in after
