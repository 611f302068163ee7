import json
import subprocess
import sys

import pytest

from memsafe._cli import main
from tests.scripts import ROOT

LOG = "epoch 1\r\n\x1b[31mtorch.OutOfMemoryError\x1b[0m: CUDA out of memory. Tried to alloc\r\nate 2.00 GiB.\r\n"


def test_a_file_from_powershell_is_explained(tmp_path, capsys):
    path = tmp_path / "train log.txt"
    path.write_bytes(LOG.encode("utf-16"))
    assert main(["explain", str(path)]) == 1
    output = capsys.readouterr().out
    assert output.split()[:2] == ["kind", "cuda_oom"]
    assert "requested  2 GiB" in output


def test_standard_input_is_explained_as_json_without_torch():
    command = [sys.executable, "-X", "importtime", "-m", "memsafe", "explain", "--json"]
    finished = subprocess.run(command, input=LOG.encode("utf-16-le"), capture_output=True, cwd=ROOT)
    document = json.loads(finished.stdout)
    assert list(document) == ["kind", "bytes_requested", "cause", "fixes", "evidence", "line", "causes"]
    assert (document["kind"], document["bytes_requested"], document["line"]) == ("cuda_oom", 2 << 30, 2)
    assert finished.returncode == 1
    assert b"torch" not in finished.stderr


@pytest.mark.parametrize("text", ["", "KeyError: 'label'"])
def test_a_log_without_a_known_failure_is_fine(tmp_path, capsys, text):
    (tmp_path / "log").write_text(text)
    assert main(["explain", str(tmp_path / "log"), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["kind"] == "not_memory"


@pytest.mark.parametrize("name", ["missing.log", "."])
def test_a_path_that_cannot_be_read_is_bad_usage(tmp_path, capsys, name):
    assert main(["explain", str(tmp_path / name)]) == 2
    output, errors = capsys.readouterr()
    assert (output, errors.count("\n")) == ("", 1)
    assert "cannot read" in errors
