"""`run.py` picks a build of torch that suits the machine. Stand-ins answer for pip and `nvidia-smi`."""

import platform
import subprocess

import pytest

import run


@pytest.fixture
def installs(monkeypatch):
    """Returns the last two arguments of each install from a named index."""

    def on_machine(system, capabilities, has_torch=False, is_online=True):
        def answer(command, **_):
            if "--index-url" in command:
                asked.append(command[-2:])
            works = has_torch if "show" in command else is_online and "--index-url" in command
            return subprocess.CompletedProcess(command, int(not works), capabilities)

        asked = []
        monkeypatch.setattr(platform, "system", lambda: system)
        monkeypatch.setattr(run, "has_nvidia_gpu", lambda: capabilities is not None)
        monkeypatch.setattr(subprocess, "run", answer)
        run.install_fitting_torch()
        return asked

    return on_machine


@pytest.mark.parametrize(
    ("system", "capabilities", "build"),
    [
        ("Linux", None, "cpu"),
        ("Linux", "8.6\n", None),
        ("Darwin", None, None),
        ("Windows", None, None),
        ("Windows", "8.6\n", "cu126"),
        ("Windows", "8.6\n12.0\n", "cu130"),
        ("Windows", 'Field "compute_cap" is not a valid field to query.', "cu126"),
    ],
)
def test_another_build_is_installed_only_where_pypis_does_not_suit(installs, system, capabilities, build):
    expected = [[f"{run.TORCH_INDEX}/{build}", f"{run.TORCH}+{build}"]] if build else []
    assert installs(system, capabilities) == expected
    assert installs(system, capabilities, has_torch=True) == []


def test_a_windows_user_is_told_when_the_gpu_will_go_unused(installs, capsys):
    installs("Windows", "8.6\n", is_online=False)
    assert "cannot use the GPU" in capsys.readouterr().err
