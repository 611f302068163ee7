"""What a user gets from `pip install`, away from the checkout. The dependencies are this environment's."""

import os
import shutil
import subprocess
import sys
import sysconfig
import textwrap
import venv
from pathlib import Path

import pytest

from tests.launching import needs
from tests.scripts import ROOT, STARTUP, run_script

PIP = [sys.executable, "-m", "pip", "--quiet"]
OFFLINE = ["--no-deps", "--no-index", "--no-build-isolation"]
PROGRAM = """
    import torch
    from torch.utils.data import DataLoader

    loader = DataLoader(torch.utils.data.TensorDataset(torch.arange(6)), 3)
    print([batch[0].tolist() for batch in loader], loader.stats().batches)
"""
TYPED = """
    from torch.utils.data import Dataset

    import memsafe

    def use(dataset: Dataset[int]) -> None:
        reveal_type(memsafe.DataLoader(dataset, num_workers="auto").plan.num_workers)
        reveal_type(memsafe.explain("text").bytes_requested)
        memsafe.DataLoader(dataset, exact="yes")
"""


def output_of(*command, cwd, exit_code=0):
    environment = {**os.environ, "PYTHONPATH": str(STARTUP)}  # Not the checkout.
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == exit_code, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """A copy, since a build leaves files beside the sources."""
    folder = tmp_path_factory.mktemp("sources")
    shutil.copytree(ROOT / "memsafe", folder / "memsafe", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    return folder


def install(requirement, folder):
    """The scripts folder of a new environment that has it."""
    venv.create(folder / "env", symlinks=os.name == "posix")
    scheme = "nt" if os.name == "nt" else "posix_prefix"
    paths = sysconfig.get_paths(scheme, {"base": str(folder / "env"), "platbase": str(folder / "env")})
    # A plain folder in a .pth file brings its packages, and not the editable memsafe that its own .pth files name.
    Path(paths["purelib"], "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    python = Path(paths["scripts"], "python")
    output_of(python, *PIP[1:], "install", "--ignore-installed", *OFFLINE, requirement, cwd=folder)
    assert str(folder / "env") in output_of(python, "-c", "import memsafe; print(memsafe.__file__)", cwd=folder)
    (folder / "train.py").write_text(textwrap.dedent(PROGRAM))
    assert output_of(python.with_name("memsafe"), "run", "train.py", cwd=folder) == "[[0, 1, 2], [3, 4, 5]] 2\n"
    return python


@needs("setuptools", "mypy")
@pytest.mark.slow
def test_a_wheel_runs_the_main_job_and_a_type_checker_sees_its_types(sources, tmp_path):
    output_of(*PIP, "wheel", *OFFLINE, "--wheel-dir", tmp_path, sources, cwd=tmp_path)
    python = install(*tmp_path.glob("*.whl"), tmp_path)
    shutil.copy(ROOT / "examples/fashion_mnist.py", tmp_path)
    assert "accuracy" in output_of(python, "fashion_mnist.py", "--generated", cwd=tmp_path)
    (tmp_path / "typed.py").write_text(textwrap.dedent(TYPED))
    # torch's own types would take a minute to read.
    (tmp_path / "mypy.ini").write_text("[mypy]\n[mypy-torch.*,numpy.*,matplotlib.*]\nfollow_imports = skip\n")
    lines = output_of(python, "-m", "mypy", "typed.py", cwd=tmp_path, exit_code=1).replace("builtins.", "").splitlines()
    assert lines[0].endswith('"int"') and lines[1].endswith('"int | None"') and 'Argument "exact"' in lines[2], lines


@needs("setuptools")
@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
@pytest.mark.slow
def test_a_git_url_gives_a_command_that_runs_a_script(sources, tmp_path):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    for arguments in (["init"], ["add", "memsafe", "pyproject.toml", "README.md", "LICENSE"], ["commit", "-m", "All"]):
        output_of("git", *identity, *arguments, cwd=sources)
    install(f"git+{sources.as_uri()}", tmp_path)


def test_the_torch_that_may_not_import_on_windows_is_ruled_out():
    assert '"torch>=2.4.1"' in (ROOT / "pyproject.toml").read_text()  # 2.4.0 needs a DLL that it does not bring.


def test_importing_patches_nothing_starts_nothing_and_prints_nothing(tmp_path):
    source = """
        import logging, multiprocessing, os, signal, sys, threading, warnings
        import numpy.random, psutil, torch, torch.utils.checkpoint
        import sympy  # Parts of an older torch import it, and it adds a warning filter.
        from torch.utils.data import dataloader
        from torch.utils.data._utils import collate

        def world():
            owners = torch, torch.utils.data, dataloader, dataloader.DataLoader, dataloader._BaseDataLoaderIter
            members = [{name: id(value) for name, value in vars(owner).items()} for owner in owners]
            handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
            hooks = sys.excepthook, sys.meta_path[:], warnings.filters[:], logging.root.handlers[:], handlers
            running = threading.enumerate(), psutil.Process().children(), multiprocessing.get_start_method(True)
            settings = dict(collate.default_collate_fn_map), dict(os.environ), torch.get_rng_state().tolist()
            return members, hooks, running, settings

        before = world()
        from memsafe import *
        after = world()
        for old, new in zip(before[0], after[0]):
            assert old.items() <= new.items()  # A package gains an attribute when a part of it is imported.
        assert before[0][2:] == after[0][2:] and before[1:] == after[1:]
    """
    assert run_script(tmp_path, source) == ("", "")
