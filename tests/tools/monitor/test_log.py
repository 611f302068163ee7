import json
import os
import random
import sys
from pathlib import Path

import pytest

from memsafe import MemsafeWarning, Monitor
from tests.scripts import start_script

STORED = Path(__file__).parents[2] / "stored" / "monitor_logs" / "v1.jsonl"
LINES = STORED.read_text().splitlines()


def read(folder, content):
    path = folder / "log.jsonl"
    path.write_bytes(content if isinstance(content, bytes) else "\n".join(content).encode())
    return Monitor.read(path)


def test_stored_version_1_log_opens():
    """Never change this file or these figures: users keep their logs."""
    report = Monitor.read(STORED)
    assert [finding.kind for finding in report.findings] == ["leaking", "near_limit", "waiting_for_data"]
    assert (report.finished, len(report.samples), report.seconds, report.peak_bytes) == (True, 20, 2.918, 337285120)
    assert [section.name for section in report.sections] == ["step"]
    last = report.samples[-1]
    assert (last.binding.name, last.gpus[0].memory_celsius, last.allocators[0].retries) == ("address_space", 72, 5)


def test_log_of_a_killed_program_opens(tmp_path):
    source = """
        import sys, time, memsafe

        with memsafe.Monitor(interval_seconds=0.01, log=sys.argv[1]) as monitor:
            with monitor.section("step"):
                pass
            while len(monitor.report.samples) < 6:
                time.sleep(0.01)
            print("ready", flush=True)
            time.sleep(100)
    """
    with start_script(tmp_path, source, tmp_path / "log") as process:
        assert process.stdout.readline() == "ready\n"
        process.kill()
    report = Monitor.read(tmp_path / "log")
    assert (report.finished, report.sections[0].calls) == (False, 1)
    assert len(report.samples) >= 5
    assert "no end on record" in str(report)


def test_log_cut_anywhere_keeps_its_whole_samples(tmp_path):
    whole = "\n".join(LINES[:6]).encode()
    for size in range(len(LINES[0]) + len(LINES[1]) + 2, len(whole), 97):
        if whole[size : size + 1] != b"\n":
            assert len(read(tmp_path, whole[:size]).samples) == whole[:size].count(b"\n") - 1


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_log_that_a_windows_shell_wrote_opens(tmp_path, encoding):
    assert read(tmp_path, "\r\n".join([*LINES, "", ""]).encode(encoding)) == Monitor.read(STORED)


def test_unknown_keys_and_records_are_skipped(tmp_path):
    lines = [json.dumps(json.loads(line) | {"novel": [1]}) for line in LINES]
    assert read(tmp_path, [lines[0], '{"type": "novel"}', *lines[1:]]) == Monitor.read(STORED)


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ([LINES[0].replace('"version":1', '"version":2'), *LINES[1:]], "version 2 log.*Upgrade memsafe"),
        ([], "does not start with the header"),
        (["epoch 1", "epoch 2"], "does not start with the header"),
        (LINES[1:], "does not start with the header"),
        ([LINES[0].replace('"alarm_percent"', '"other"'), *LINES[1:]], "line 1: .*Correct the line$"),
        (LINES[:1], "holds no samples"),
        ([*LINES[:2], LINES[2][:50], *LINES[3:]], "line 3: not a JSON object"),
        ([*LINES[:2], LINES[3], LINES[2]], "line 4: the sample is out of order"),
        ([*LINES, *LINES], "a second log starts here"),
        ([LINES[0], LINES[1].replace('"limits"', '"other"')], "line 2: limits is missing"),
        ([LINES[0], json.dumps(json.loads(LINES[1]) | {"seconds": float("nan")})], "line 2: seconds cannot be NaN"),
    ],
)
def test_bad_log_is_refused_with_its_cause(tmp_path, lines, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, lines)


def test_any_wrong_value_is_either_shown_or_refused_with_its_line(tmp_path):
    chance, refused = random.Random(0), 0
    for _ in range(300):
        records = [json.loads(line) for line in LINES[:4]]
        holder = records[chance.randrange(1, 4)]
        while isinstance(value := holder[key := chance.choice(list(holder))], list) and value and chance.random() < 0.8:
            holder = value[0]
        holder[key] = chance.choice([None, "text", -1, 0, 1e30, 0.5, True, [], [[]], {}])
        try:
            assert str(read(tmp_path, map(json.dumps, records))).startswith("verdict")
        except ValueError as error:
            assert ", line " in str(error)
            refused += 1
    assert 50 < refused < 300


def test_existing_file_is_refused_and_kept_unless_it_is_empty(tmp_path):
    path = tmp_path / "log"
    path.touch()
    with Monitor(log=path, alarm_percent=100):
        pass
    before = path.read_bytes()
    with pytest.raises(FileExistsError, match="choose another name"):
        Monitor(log=path).start()
    assert path.read_bytes() == before != b""


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
def test_full_disk_ends_the_log_but_not_the_monitor():
    with pytest.warns(MemsafeWarning, match="without its log") as caught:  # noqa: SIM117
        with Monitor(log="/dev/full", alarm_percent=100) as monitor:
            pass
    assert (len(caught), monitor.report.finished) == (1, True)


def test_plot_draws_the_logs_figures(tmp_path):
    pytest.importorskip("matplotlib")
    report = Monitor.read(STORED)
    figure = report.plot(tmp_path / "run.png")
    lines = {line.get_label(): line for axes in figure.axes for line in axes.lines}
    assert max(lines["process tree"].get_ydata()) == report.peak_bytes / 2**20
    assert {"alarm", "waiting for data", "GPU 0 busy", "cuda:1 allocated"} <= set(lines)
    assert (tmp_path / "run.png").read_bytes().startswith(b"\x89PNG")


def test_plot_without_matplotlib_names_the_fix(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    with pytest.raises(ImportError, match="pip install matplotlib"):
        Monitor.read(STORED).plot()


def test_log_written_by_release_0_2_0_opens_whole():
    path = STORED.with_name("v1-0.2.0.jsonl")
    *records, end = map(json.loads, path.read_text().splitlines())
    report = Monitor.read(path)
    assert [(finding.kind, finding.evidence, finding.fix) for finding in report.findings] == [
        tuple(finding.values()) for finding in end["findings"]
    ]
    assert (report.finished, report.seconds, report.peak_bytes) == (True, end["seconds"], end["peak_bytes"])
    assert [(sample.seconds, sample.memory_bytes, sample.seconds_left) for sample in report.samples] == [
        (each["seconds"], each["memory_bytes"], each["seconds_left"]) for each in records if each["type"] == "sample"
    ]
