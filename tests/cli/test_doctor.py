import json
import os
import subprocess
import sys

import pytest

from memsafe._base.text import GIB
from memsafe._cli import doctor, main
from memsafe._system import Limit, Snapshot
from memsafe._tools.doctor import PAGEFILE_SCRIPT, examine
from memsafe._tools.doctor.facts import Facts
from tests.scripts import ROOT


def run_doctor(*prefix, **environment):
    command = [*prefix, sys.executable, "-X", "importtime", "-m", "memsafe", "doctor", "--json"]
    return subprocess.run(command, capture_output=True, text=True, cwd=ROOT, env=os.environ | environment)


def test_findings_exit_with_one_and_need_no_torch_and_show_no_secrets():
    finished = run_doctor(OMP_NUM_THREADS="99999", SOME_TOKEN="hidden-value")
    assert finished.returncode == 1
    assert "threads" in [finding["code"] for finding in json.loads(finished.stdout)["findings"]]
    assert "torch" not in finished.stderr
    assert "hidden-value" not in finished.stdout


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces `ulimit -v`")
def test_real_rlimits_are_reported():
    document = json.loads(run_doctor("sh", "-c", 'ulimit -v 200000; ulimit -n 100; exec "$@"', "sh").stdout)
    assert document["binding"] == "address_space"
    assert 0 < document["headroom_bytes"] < 200000 * 1024
    assert document["open_files_limit"] == 100
    assert "open_files" in [finding["code"] for finding in document["findings"]]


def test_a_sound_machine_exits_with_zero(monkeypatch, capsys):
    facts = Facts(machine=Snapshot(limits=(Limit("ram", 16 * GIB, 8 * GIB),)))
    monkeypatch.setattr(doctor, "examine", lambda: examine(facts))
    assert main(["doctor"]) == 0
    assert "RAM binds" in capsys.readouterr().out


def test_the_script_is_printed_alone(capsys):
    assert main(["doctor", "--pagefile-script"]) == 0
    assert capsys.readouterr().out == PAGEFILE_SCRIPT
    assert main(["doctor", "--pagefile-script", "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == {"script": PAGEFILE_SCRIPT}
