import csv
import json

import pytest

from benchmarks import compare, pinning, reports
from benchmarks.trial import Result


def read_csv(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def test_a_setting_that_dies_is_a_row_in_every_output(tmp_path, capsys):
    pytest.importorskip("matplotlib")
    outputs = [f"--{kind}={tmp_path / name}" for kind, name in (("csv", "c"), ("json", "j"), ("plot", "p.png"))]
    setting = ["--loaders", "stock", "--workers", "1", "0", "--no-memory"]
    assert compare.main(["tests.benchmarks.factories:DiesInWorker", *setting, *outputs]) == 0
    error = 'ValueError: no row "é", sorry'
    assert error in capsys.readouterr().out
    assert [(row["error"], row["samples"]) for row in read_csv(tmp_path / "c")] == [(error, ""), ("", "10")]
    document = json.loads((tmp_path / "j").read_text())
    assert document["version"] == 1
    assert [row["status"] for row in document["results"]] == ["failed", "ok"]
    assert (tmp_path / "p.png").read_bytes().startswith(b"\x89PNG")


def test_the_grid_leaves_out_what_a_loader_would_refuse_or_repeat():
    args = compare.make_parser().parse_args(["slow", "--workers", "0", "auto", "--prefetch", "2", "4"])
    assert [compare.label(trial) for trial in compare.grid(args)] == [
        "stock workers=0",
        "memsafe workers=0",
        "memsafe workers=auto prefetch=2",
        "memsafe workers=auto prefetch=4",
    ]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("jpg", "or module:factory"),
        ("slow --workers -1", "number of workers"),
        ("slow --batch-size 0", "above 0"),
        ("slow --scale nan", "expected a number"),
        ("slow --pin maybe", "on or off"),
        ("slow --csv no/such/folder.csv", "no folder"),
        ("slow --json .", "is a folder"),
        ("slow --plot plot.txt", ".png"),
        ("slow --loaders stock --workers auto", "has no auto"),
        ("mine:data --scale 2", "built-in"),
        ("no_such_module:data", "No module named 'no_such_module'"),
    ],
)
def test_bad_input_is_explained(command, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        compare.main(command.split())
    assert message in capsys.readouterr().err.splitlines()[-1]


def test_text_cannot_become_a_formula(tmp_path):
    texts = ["=1+1", "+1", "-1", "@A1", " =1", "\tx"]
    reports.write_csv(tmp_path / "c", [{"text": text, "number": -1} for text in texts])
    assert read_csv(tmp_path / "c") == [{"text": f"'{text}", "number": "-1"} for text in texts]


def test_the_gpu_benchmark_says_when_it_is_skipped(monkeypatch, capsys):
    monkeypatch.setattr(compare, "has_cuda", lambda: False)
    assert pinning.main([]) == 0
    assert capsys.readouterr().out.startswith("Skipped")


def test_the_gpu_benchmark_tries_each_loader_pinned_and_not(monkeypatch, tmp_path):
    monkeypatch.setattr(compare, "has_cuda", lambda: True)
    monkeypatch.setattr(compare, "run", lambda trial, **_: Result("failed", trial.device))
    assert pinning.main(["--json", str(tmp_path / "j")]) == 1
    rows = json.loads((tmp_path / "j").read_text())["results"]
    assert {(row["loader"], row["pin_memory"], row["error"]) for row in rows} == {
        (loader, pin, "cuda") for loader in ("stock", "memsafe") for pin in (False, True)
    }
    assert [(row["loader"], row["device"]) for row in rows if "device" in row] == [("memsafe", "cuda")]
