"""The log: JSON Lines, with a header first and each line written whole, so that a kill loses at most one."""

import dataclasses
import io
import json
import os
from collections.abc import Iterator
from typing import Any

from memsafe._tools.monitor.history import History, extended
from memsafe._tools.monitor.plain import from_plain, to_plain
from memsafe._tools.monitor.report import Report, summarize
from memsafe._tools.monitor.samples import Sample

FORMAT, VERSION = "memsafe-monitor", 1
_LONGEST_LINE = 1 << 24

Record = dict[str, Any]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Header:
    started_at: str
    pid: int | None
    alarm_percent: float


def header_record(header: Header) -> Record:
    return {"type": "header", "format": FORMAT, "version": VERSION, **to_plain(header)}


def sample_record(sample: Sample) -> Record:
    # These follow from the fields. They are there for other programs, and are not read back.
    derived = {
        "binding": sample.binding.name,
        "used_percent": round(sample.used_percent, 1),
        "memory_bytes": sample.memory_bytes,
        "seconds_left": sample.seconds_left,
    }
    return {"type": "sample", **to_plain(sample), **derived}


def alarm_record(sample: Sample, message: str) -> Record:
    return {"type": "alarm", "seconds": sample.seconds, "message": message}


def report_record(report: Report) -> Record:
    record = {"type": "report", **to_plain(dataclasses.replace(report, samples=()))}
    del record["samples"]
    return record


class Writer:
    """Unbuffered, so that a forked child has nothing of the parent's to flush."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._file = io.FileIO(path, "a")
        if os.fstat(self._file.fileno()).st_size:
            self._file.close()
            raise FileExistsError(
                f"{os.fspath(path)} already exists, and a log never overwrites a file. Remove it or choose another name"
            )

    def write(self, record: Record) -> None:
        line = json.dumps(record, separators=(",", ":")).encode() + b"\n"
        while line:
            line = line[self._file.write(line) :]

    def close(self) -> None:
        self._file.close()


def read(path: str | os.PathLike[str]) -> Report:
    name = os.fspath(path)
    records = _records(name)
    header = _read_header(name, *next(records, (1, {})))
    history: History | None = None
    finished = False
    for number, record in records:
        kind = record.get("type")
        if kind == "header":
            raise ValueError(f"{name}, line {number}: a second log starts here. Give each run a file of its own")
        if kind == "sample":
            sample = _decode(Sample, name, number, record)
            if not sample.limits or sample.seconds < (history.samples[-1].seconds if history else 0):
                raise ValueError(f"{name}, line {number}: the sample is out of order or has no limits. Delete the line")
            history = extended(history, sample)
        finished = finished or kind == "report"
    if history is None:
        raise ValueError(f"{name} holds no samples: the run ended before the first was written")
    return summarize(history, header.alarm_percent, finished=finished)


def _records(name: str) -> Iterator[tuple[int, Record]]:
    """Each with its line number. Only the last line may be broken, which is what a kill leaves."""
    with open(name, "rb") as binary:
        # PowerShell's `>` writes UTF-16.
        text = io.TextIOWrapper(binary, json.detect_encoding(binary.peek(4)[:4]), errors="replace")
        broken_number, started = None, False
        for number, line in enumerate(iter(lambda: text.readline(_LONGEST_LINE), ""), 1):
            if not line.strip():
                continue
            if broken_number is not None:
                raise ValueError(f"{name}, line {broken_number}: not a JSON object. Delete the line to read the rest")
            try:
                record = json.loads(line)
            except (ValueError, RecursionError):
                record = None
            if isinstance(record, dict):
                started = True
                yield number, record
            elif started:
                broken_number = number
            else:
                return


def _read_header(name: str, number: int, record: Record) -> Header:
    version = record.get("version")
    if record.get("format") != FORMAT or type(version) is not int or version < 1:
        raise ValueError(
            f"{name} does not start with the header of a memsafe monitor log. "
            "Give a file written by Monitor(log=...) or `memsafe monitor --log`"
        )
    if version > VERSION:
        raise ValueError(
            f"{name} is a version {version} log, and this memsafe reads up to version {VERSION}. Upgrade memsafe"
        )
    header: Header = _decode(Header, name, number, record)
    return header


def _decode(kind: type, name: str, number: int, record: Record) -> Any:
    try:
        return from_plain(kind, record, "the record")
    except TypeError as error:
        fix = "Correct the line" if kind is Header else "Correct the line or delete it"
        raise ValueError(f"{name}, line {number}: {error}. {fix}") from None
