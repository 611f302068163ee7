"""An exception leaves a worker with its type and its fields, whatever its constructor takes."""

import json
import subprocess
import threading
import traceback
import urllib.error

import pytest

from memsafe._transport.errors import unwrap_error, wrap_error


class KeywordsOnly(Exception):
    __slots__ = ("row",)

    def __init__(self, *, row, holder=None):
        super().__init__(f"row {row} is bad")
        self.row, self.holder = row, holder


def carried(error, advice=""):
    try:
        raise error
    except Exception:
        return unwrap_error(wrap_error("in a worker"), advice)


@pytest.mark.parametrize(
    ("error", "names"),
    [
        (subprocess.CalledProcessError(7, ["convert"], b"out"), ["returncode", "cmd", "output"]),
        (FileNotFoundError(2, "No such file", "a.jpg"), ["errno", "strerror", "filename", "args"]),
        (UnicodeDecodeError("utf-8", b"\xff", 0, 1, "invalid"), ["object", "start", "end", "reason"]),
        (json.JSONDecodeError("Expecting value", "{x", 1), ["pos", "lineno", "doc"]),
        (urllib.error.HTTPError("http://127.0.0.1/", 503, "Slow Down", {}, None), ["code", "reason"]),
        (KeywordsOnly(row=3), ["row"]),
        (ValueError("shape", (1, 2)), ["args"]),
    ],
    ids=lambda value: type(value).__name__,
)
def test_the_type_the_fields_and_the_workers_traceback_arrive(error, names):
    got = carried(error)
    assert type(got) is type(error) and str(error) in str(got)
    assert [getattr(got, name) for name in names] == [getattr(error, name) for name in names]
    assert "".join(traceback.format_exception(got)).count("in carried") == 1


@pytest.mark.parametrize("holder", [threading.Lock, lambda: bytes(5 << 20)])
def test_a_field_that_cannot_travel_costs_no_other(holder):
    got = carried(KeywordsOnly(row=3, holder=holder()))
    assert (type(got), got.row, got.holder) == (KeywordsOnly, 3, None)


@pytest.mark.parametrize(
    "error", [FileNotFoundError(2, "No such file", "a.jpg"), ModuleNotFoundError("no x", name="x")]
)
def test_advice_is_part_of_the_message(error):
    got = carried(error, " Copy it there.")
    assert type(got) is type(error) and str(error) in str(got) and str(got).endswith("Copy it there.")
