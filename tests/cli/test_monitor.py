import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from memsafe import Monitor
from memsafe._cli import main
from memsafe._system.current import host
from memsafe._tools.monitor import views
from tests.scripts import run_script, start_script
from tests.tools.monitor.samples import sample

STORED = str(Path(__file__).parents[1] / "stored" / "monitor_logs" / "v1.jsonl")
COMMAND = "import sys; from memsafe._cli import main; sys.exit(main(['monitor', *sys.argv[1:]]))"
QUICK = ("--interval", "0.02", "--alarm", "100")
posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals and terminals")


@pytest.fixture
def monitor(capsys):
    def run(*words):
        return main(["monitor", *map(str, words)]), *capsys.readouterr()

    return run


def test_piped_output_is_a_line_for_each_sample_and_then_the_verdict(monitor):
    code, output, errors = monitor("--count", 3, *QUICK)
    table, report = output.split("\n\n")
    assert (code, errors, len(table.splitlines()) % 3) == (0, "", 1)
    assert report.startswith("verdict")
    assert "\x1b" not in output


def test_json_lines_are_the_log(monitor, tmp_path):
    _, output, _ = monitor("--pid", os.getpid(), "--count", 2, "--json", "--log", tmp_path / "log", *QUICK)
    records = [json.loads(line) for line in output.splitlines()]
    assert [record["type"] for record in records] == ["header", "sample", "sample", "report"]
    assert records[1]["processes"][0]["pid"] == os.getpid()
    assert records == [json.loads(line) for line in (tmp_path / "log").read_text().splitlines()]


def test_duration_ends_it_even_within_an_interval(monitor):
    _, output, _ = monitor("--duration", 0.1, "--interval", 3600, "--json", "--alarm", 100)
    assert json.loads(output.splitlines()[-1])["seconds"] >= 0.1
    assert len(output.splitlines()) == 4


def test_alarm_is_printed_once_and_is_a_finding(monitor, monkeypatch):
    monkeypatch.setattr(host, "memory_limits", lambda: sample(0, mib=7000).limits)
    code, output, _ = monitor("--count", 3, "--interval", 0.01)
    assert (code, output.count("ALARM")) == (1, 1)


@pytest.mark.parametrize(
    ("work", "verdict", "code"),
    [("pool.apply(time.sleep, (0.05,))", "waiting_for_data", 1), ("sum(range(100_000))", "compute_bound", 0)],
)
def test_other_process_is_judged_and_its_exit_ends_the_watch(monitor, tmp_path, work, verdict, code):
    source = f"""
        import multiprocessing, os, sys, time

        if __name__ == "__main__":
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                pool.apply(time.sleep, (0,))
                print("ready", flush=True)
                while not os.path.exists(sys.argv[1]) or open(sys.argv[1]).read().count("\\n") < 30:
                    {work}
    """
    log = tmp_path / "log"
    with start_script(tmp_path, source, log) as process:
        assert process.stdout.readline() == "ready\n"
        assert monitor("--pid", process.pid, "--log", log, "--interval", 0.08, "--alarm", 100)[0] == code
    assert (Monitor.read(log).verdict, Monitor.read(log).finished) == (verdict, True)


@posix_only
@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM"])
def test_signal_ends_it_with_the_verdict(tmp_path, name):
    source = f"import signal; signal.signal(signal.SIGINT, signal.default_int_handler); {COMMAND}"
    with start_script(tmp_path, source, "--interval", 60, "--alarm", 100, "--log", tmp_path / "log") as process:
        assert "RAM free" in process.stdout.readline()
        process.send_signal(getattr(signal, name))
        output, errors = process.stdout.read(), process.stderr.read()
    assert (process.returncode, errors, Monitor.read(tmp_path / "log").finished) == (0, "", True)
    assert "verdict" in output


@posix_only
def test_reader_that_goes_away_ends_it_quietly(tmp_path):
    with start_script(tmp_path, COMMAND, *QUICK) as process:
        process.stdout.readline()
        process.stdout.close()
        assert process.stderr.read() == ""


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
@pytest.mark.parametrize(
    ("redirection", "code", "errors"),
    [(">/dev/full", 2, "memsafe monitor: [Errno 28] No space left on device\n"), (">&-", 0, "")],
)
def test_output_that_cannot_be_written_gives_no_traceback(redirection, code, errors):
    command = ["sh", "-c", f'exec "$@" {redirection}', "sh", sys.executable, "-c", COMMAND, "--count", "1", *QUICK]
    done = subprocess.run(command, stderr=subprocess.PIPE, text=True, timeout=200)
    assert (done.returncode, done.stderr) == (code, errors)


@posix_only
def test_terminal_is_redrawn_and_given_back_before_the_verdict():
    ours, theirs = os.openpty()
    command = [sys.executable, "-c", COMMAND, "--count", "2", *QUICK]
    with subprocess.Popen(command, stdout=theirs, env={**os.environ, "TERM": "xterm"}), open(ours, "rb", 0) as terminal:
        output = b""
        while b"growth" not in output.partition(b"\x1b[?1049l")[2]:
            output += terminal.read(4096)
        os.close(theirs)
    live, _, after = output.partition(b"\x1b[?1049l")
    assert (live.count(b"\x1b[H"), after.split()[0]) == (2, b"verdict")


def test_screen_fits_the_terminal_and_keeps_the_gpus():
    lines = views.screen(sample(5, mib=7000, worker_mib=9, gpu=50), 80, columns=72, lines=13)
    assert (len(lines), max(map(len, lines)) < 72) == (13, True)
    assert "ALARM" in lines[0]
    assert lines[-1].split() == ["0", "-", "-", "-", "50", "-", "-", "-", "-", "-", "-"]


def test_report_is_wrapped_between_words_within_its_column():
    report = str(Monitor.read(STORED))
    lines = views.wrapped(report, 80).splitlines()
    assert (max(map(len, lines)) < 80, " ".join(lines).split()) == (True, report.split())
    assert len(lines[1]) - len(lines[1].lstrip()) == lines[0].index("leaking")


def test_neither_torch_nor_matplotlib_is_imported(tmp_path):
    source = f"""
        import sys
        from memsafe._cli import main

        main(["monitor", "--count", "1"]), main(["monitor", "--read", {STORED!r}])
        assert not {{"torch", "matplotlib", "numpy"}} & set(sys.modules)
    """
    assert "leaking" in run_script(tmp_path, source)[0]


def test_saved_log_gives_its_verdict_and_its_plot(monitor, tmp_path):
    pytest.importorskip("matplotlib")
    code, output, _ = monitor("--read", STORED, "--json", "--plot", tmp_path / "run.svg")
    assert (code, json.loads(output)["verdict"]) == (1, "leaking")
    assert "<svg" in (tmp_path / "run.svg").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--pid", 0], "--pid must be"),
        (["--pid", 2**40], "--pid must be"),
        (["--pid", 2**31 - 3, "--log", "new"], "no running process"),
        (["--count", 0], "--count must be above 0"),
        (["--duration", "nan"], "--duration must be above 0"),
        (["--interval", 0], "--interval must be"),
        (["--alarm", 0.8], "such as 80"),
        (["--log", "kept.png"], "never overwrites"),
        (["--log", "nowhere/log"], "cannot write nowhere/log"),
        (["--read", "nothing"], "cannot read nothing"),
        (["--read", "kept.png"], "header of a memsafe monitor log"),
        (["--read", STORED, "--pid", 1], "cannot go with --read"),
        (["--read", "kept.png", "--plot", "kept.png"], "would overwrite the log"),
        (["--plot", "run.doc"], ".png, .svg or .pdf"),
        (["--plot", "nowhere/run.png"], "no folder"),
        (["--plot", "run.png"], "pip install matplotlib"),
    ],
)
def test_bad_usage_is_told_at_once_and_changes_nothing(monitor, tmp_path, monkeypatch, words, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    Path("kept.png").write_text("mine")
    code, output, errors = monitor(*words)
    assert (code, output) == (2, "")
    assert message in errors
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"kept.png": "mine"}
