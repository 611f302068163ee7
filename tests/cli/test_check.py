import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from memsafe._cli import main
from tests.scripts import ROOT

START = "from torch.utils.data import DataLoader\nloader = DataLoader([], num_workers=2)\n"
UNGUARDED = START + "list(loader)"
GUARDED = START + 'if __name__ == "__main__":\n    list(loader)'


@pytest.fixture(autouse=True)
def scripts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("good.py").write_bytes(GUARDED.encode())
    Path("train.py").write_bytes(UNGUARDED.encode())


def test_a_correct_script_gives_no_output_and_0(capsys):
    assert main(["check", "good.py"]) == 0
    assert capsys.readouterr() == ("", "Checked 1 file: 0 findings.\n")


def test_a_file_that_does_not_parse_is_reported_and_the_rest_are_checked_once(capsys):
    Path("broken.py").write_text("def (")
    assert main(["check", ".", "train.py"]) == 1
    broken, train = capsys.readouterr().out.splitlines()
    assert broken.startswith("broken.py:1:5: does not parse")
    assert train.startswith("train.py:3:1: starts loader workers")


def test_a_missing_path_is_bad_usage_and_nothing_is_changed(capsys):
    assert main(["check", "--fix", "train.py", "absent.py"]) == 2
    assert "absent.py: No such file" in capsys.readouterr().err
    assert Path("train.py").read_text() == UNGUARDED


def test_a_notebook_is_not_passed_in_silence(capsys):
    Path("study.ipynb").write_text("{}")
    assert main(["check", "study.ipynb"]) == 1
    assert "is a notebook" in capsys.readouterr().out


def test_json_holds_the_findings_and_the_fixes(capsys):
    assert main(["check", "--json", "--diff", "."]) == 1
    document = json.loads(capsys.readouterr().out)
    (finding,), (repair,) = document["findings"], document["fixes"]
    assert document["files_checked"] == 2
    assert finding.pop("message").startswith("starts loader workers")
    assert finding == {"path": "train.py", "line": 3, "column": 1, "kind": "missing_guard"}
    assert "+    list(loader)" in repair.pop("diff")
    assert repair == {"path": "train.py", "is_written": False, "declined_because": None}


def test_fix_adds_the_guard_and_gives_0(capsys):
    assert main(["check", "--fix", "."]) == 0
    assert capsys.readouterr().out == "train.py: added the guard.\n"
    assert Path("train.py").read_text() == GUARDED


def test_a_declined_fix_keeps_the_finding_and_says_why(capsys):
    Path("report.py").write_text("if False:\n    import train\n")
    assert main(["check", "--fix", "train.py"]) == 1
    finding, reason = capsys.readouterr().out.splitlines()
    assert finding.startswith("train.py:3:1:")
    assert reason.startswith("train.py: not fixed: report.py imports it")


@pytest.mark.skipif(not shutil.which("git"), reason="needs git to apply the patch")
@pytest.mark.parametrize(("flags", "newline"), [(["--diff"], "\n"), (["--fix", "--diff"], "\r\n")])
def test_diff_changes_nothing_and_prints_a_patch_that_applies(capsysbinary, flags, newline):
    before, after = (
        f"# coding: latin-1\n{text}  # é".replace("\n", newline).encode("latin-1") for text in (UNGUARDED, GUARDED)
    )
    Path("train.py").write_bytes(before)
    assert main(["check", *flags, "."]) == 1
    assert Path("train.py").read_bytes() == before
    subprocess.run(
        ["git", "-c", "core.autocrlf=false", "apply", "-p0"], input=capsysbinary.readouterr().out, check=True
    )
    assert Path("train.py").read_bytes() == after


def test_it_needs_only_the_standard_library_as_the_pre_commit_hook_assumes(tmp_path):
    command = [sys.executable, "-S", "-m", "memsafe", "check", "--fix", str(tmp_path)]  # -S hides site-packages.
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert Path("train.py").read_text() == GUARDED


@pytest.mark.parametrize(("extra_bytes", "words"), [(0, "starts loader workers"), (1, "is larger than 4 MiB")])
def test_a_file_past_the_size_limit_is_refused(capsys, extra_bytes, words):
    Path("train.py").write_bytes(f"{UNGUARDED}\n#".encode().ljust(4 * 2**20 + extra_bytes))
    assert main(["check", "train.py"]) == 1
    assert words in capsys.readouterr().out


def test_a_module_past_the_size_limit_is_not_followed_and_hides_nothing(capsys):
    Path("table.py").write_text("x = [1, 2, 3]\n" * 350_000)
    Path("train.py").write_text(f"import table\n{UNGUARDED}")
    assert main(["check", "train.py"]) == 1
    assert capsys.readouterr().out.startswith("train.py:4:1: starts loader workers")


@pytest.mark.skipif(sys.platform != "linux", reason="needs a limit on address space")
def test_a_lack_of_memory_and_deep_nesting_are_told_apart():
    import resource

    Path("flat.py").write_text("x = [1, 2, 3]\n" * 100_000)
    Path("nested.py").write_text("x = " + "-" * 10_000 + "1")
    result = subprocess.run(
        [sys.executable, "-m", "memsafe", "check", Path.cwd()],
        cwd=ROOT,
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (120 * 2**20,) * 2),
    )
    flat, nested, train = result.stdout.splitlines()
    assert "memory ran out" in flat and "nested too deeply" in nested and "starts loader workers" in train
