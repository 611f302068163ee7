"""The logic of `python run.py gpu`, with stand-ins for the GPU."""

import json
import re
import subprocess
import sys
from dataclasses import replace

import pytest

import run
from benchmarks import compare, gpu, pinning
from benchmarks.trial import Result
from tests.scripts import eventually, is_running
from tests.system.nvml_driver import install_driver

TESTS = """
import pytest
gpu = pytest.mark.gpu
def test_plain(): assert False
@gpu
def test_good(): pass
@gpu
def test_absent(): pytest.skip()
"""


def writing(text, then=""):
    return ["-S", "-c", f"import sys; open(sys.argv[1], 'w').write({text!r}); {then}"]


def test_every_file_with_a_gpu_test_is_run_and_the_time_adds_up():
    tests, *_ = parts = gpu.parts()
    names = {"test_device.py", "test_pinning.py", "test_gpus.py", "test_on_a_gpu.py"}
    assert names <= {gpu.Path(each).name for each in tests.command}
    assert sum(part.seconds for part in parts) <= 550


def test_the_table_has_each_parts_figures(monkeypatch, tmp_path, capsys):
    def timed(trial, **_):
        speed = {"stock": 100, "memsafe": 200}[trial.loader] * (1 + trial.options["pin_memory"])
        return Result("ok", None, 4, 8, 1.0, speed, 0.1, 1.0, gpu_percent=90)

    install_driver(monkeypatch)
    monkeypatch.setattr(compare, "has_cuda", lambda: True)
    monkeypatch.setattr(compare, "run", timed)
    tests, loops, budgets = gpu.parts()
    assert pinning.main([*loops.command[1:], str(tmp_path / "loops")]) == 0
    row = {"model": "mlp", "mode": "sgd", "batch_size": 8, "measured_bytes": 1024, "estimated_bytes": {"memsafe": 1000}}
    texts = '<a><testcase name="test_x"/></a>', (tmp_path / "loops").read_text(), json.dumps({"rows": [row]})
    parts = [replace(part, command=writing(text)) for part, text in zip((tests, loops, budgets), texts, strict=True)]
    monkeypatch.setattr(gpu, "parts", lambda: parts)
    capsys.readouterr()
    assert gpu.main([]) == 0
    table = capsys.readouterr().out
    assert "| `test_x` | passed |" in table and "-2.3% from the allocator's peak of 1 KiB" in table
    assert '`device="cuda"` | 400 samples/s, 2.00 times pinned stock, GPU 90% busy' in table
    assert "NVML does not see" not in table


def test_a_skipped_test_is_no_pass(monkeypatch, tmp_path):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    (tmp_path / "test_it.py").write_text(TESTS)
    tests = gpu.parts()[0]
    command = [*(each for each in tests.command[:-1] if not each.endswith(".py")), str(tmp_path), tests.command[-1]]
    rows, is_well = gpu.measure([replace(tests, command=command)])
    assert [outcome for _, outcome in rows] == ["passed", "SKIPPED", "FAILED: 1 skipped"] and not is_well


def test_a_part_that_hangs_is_ended_with_its_children_and_the_next_runs():
    hangs = (
        "import pathlib, subprocess, sys\n"
        "child = subprocess.Popen([sys.executable, '-S', '-c', 'import time; time.sleep(99)'])\n"
        "pathlib.Path(sys.argv[1]).write_text(str(child.pid)); child.wait()"
    )
    part = gpu.Part("hangs", 2, ["-S", "-c", hangs], lambda path: [("child", path.read_text())])
    others = [replace(part, seconds=60, command=["-S", "-c", code]) for code in ("raise SystemExit(3)", "")]
    ((_, child), *rows), is_well = gpu.measure([part, *others])
    assert [row[1] for row in rows] == ["FAILED: stopped after 2 s", "FAILED: exit status 3", "FAILED: no results"]
    assert not is_well and eventually(lambda: not is_running(int(child)))


def test_with_no_gpu_nothing_is_installed_or_run(monkeypatch, capsys):
    monkeypatch.setattr(compare, "has_cuda", lambda: False)
    monkeypatch.setattr(run, "has_nvidia_gpu", lambda: False)
    monkeypatch.setattr(run, "set_up", pytest.fail)
    monkeypatch.setattr(gpu, "measure", pytest.fail)
    assert run.main(["gpu"]) == gpu.main([]) == 0
    output = capsys.readouterr()
    assert "no NVIDIA GPU" in output.err and "no GPU" in output.out


@pytest.mark.parametrize(
    ("own", "in_venv", "chosen", "installs"),
    [
        ("cuda", None, "own", 0),
        ("cuda", "cuda", "venv", 0),
        ("cuda", "cpu", "own", 0),
        ("cpu", None, "own", 0),
        (None, None, "venv", 1),
    ],
)
def test_an_installed_torch_is_used_where_it_is(monkeypatch, own, in_venv, chosen, installs):
    pythons, calls = {"own": sys.executable, "venv": "venv-python"}, []
    builds = {sys.executable: own, "venv-python": in_venv}

    def succeeds(python, _, code):
        return builds[python] == "cuda" if "cuda" in code else bool(builds[python] or calls)

    monkeypatch.setattr(run, "PYTHON", "venv-python")
    monkeypatch.setattr(run, "has_nvidia_gpu", lambda: True)
    monkeypatch.setattr(run, "succeeds", succeeds)
    monkeypatch.setattr(run, "set_up", calls.append)
    monkeypatch.setattr(run, "python", lambda script, executable: executable)
    assert (run.main(["gpu"]), len(calls)) == (pythons[chosen], installs)


def test_every_dependency_is_looked_for():
    listed = re.search(r"^dependencies = \[(.*?)\]", (run.ROOT / "pyproject.toml").read_text(), re.M | re.S)[1]
    assert {*re.findall(r'"(\w[\w-]*)', listed), "pytest"} == {*run.GPU_NEEDS.values(), "torch"}


def test_missing_packages_are_named_and_not_fetched(monkeypatch):
    monkeypatch.setattr(run, "has_nvidia_gpu", lambda: True)
    monkeypatch.setattr(run, "succeeds", lambda python, _, code: "pynvml" not in code)
    monkeypatch.setattr(subprocess, "Popen", pytest.fail)
    with pytest.raises(SystemExit, match="pip install nvidia-ml-py`"):
        run.main(["gpu"])
