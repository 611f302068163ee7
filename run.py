"""Set up .venv if need be, then run the example, the tests or the linters in it.

    python run.py example [ARGS]        train a small CNN on Fashion-MNIST
    python run.py test [PYTEST ARGS]    run the tests
    python run.py gpu                   run every GPU test and benchmark, with this Python if it has torch
    python run.py lint                  run ruff and mypy
    python run.py frameworks            install the linters and the frameworks, without which some tests skip

Needs only Python 3.10 or newer. To start afresh, delete .venv.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import platform
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent
VENV = ROOT / ".venv"
PYTHON = VENV / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
EXTRAS = {"example": "examples", "test": "test", "gpu": "test", "lint": "dev", "frameworks": "dev,frameworks"}
# What `gpu` needs beside torch: each module, and the package that has it.
GPU_NEEDS = {
    "pynvml": "nvidia-ml-py",
    **{name: name for name in ("numpy", "psutil", "cloudpickle", "xxhash", "threadpoolctl", "pytest")},
}

# Pinned, and given a build's label: with a range, pip would prefer a newer default build from any other index it knows.
TORCH = "torch==2.13.0"
TORCH_INDEX = "https://download.pytorch.org/whl"


def say(message: str) -> None:
    print(f"run.py: {message}", file=sys.stderr, flush=True)


def succeeds(*command: str | Path) -> bool:
    """Run a command silently, as a question."""
    try:
        return subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True).returncode == 0
    except OSError:
        return False


def python(*args: str | Path, cwd: Path | None = ROOT, executable: str | Path | None = None) -> int:
    """Run Python, by default the environment's, and return its exit status as a shell would."""
    process = subprocess.Popen([executable or PYTHON, *args], cwd=cwd)
    while process.returncode is None:
        # Ctrl-C reaches the child too. Let it stop its workers and report.
        with contextlib.suppress(KeyboardInterrupt):
            process.wait()
    return process.returncode if process.returncode >= 0 else 128 - process.returncode


def pip_install(*args: str) -> bool:
    return subprocess.run([PYTHON, "-m", "pip", "install", "--quiet", *args], cwd=ROOT).returncode == 0


def create_venv() -> None:
    if succeeds(PYTHON, "-m", "pip", "--version"):
        return
    say(f"creating {VENV}")
    if subprocess.run([sys.executable, "-m", "venv", VENV]).returncode:
        sys.exit("run.py: could not create .venv. Delete it if it exists; on Debian or Ubuntu, install python3-venv.")


def has_nvidia_gpu() -> bool:
    return any(Path("/dev").glob("nvidia[0-9]*")) or succeeds("nvidia-smi", "-L")


def cuda_build() -> str:
    """CUDA 12.6 runs on older cards and drivers, but has no code for cards of compute capability 10 or more."""
    with contextlib.suppress(OSError, ValueError):
        query = ["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"]
        if max(map(float, subprocess.run(query, capture_output=True, text=True).stdout.split())) >= 10:
            return "cu130"
    return "cu126"


def install_fitting_torch(*options: str) -> None:
    """Install another build of torch where PyPI's does not suit this machine."""
    system, has_gpu = platform.system(), has_nvidia_gpu()
    if system == "Linux" and not has_gpu:
        build, drawback = "cpu", "may bring several GB of CUDA libraries"
    elif system == "Windows" and has_gpu:
        build, drawback = cuda_build(), "cannot use the GPU"
    else:
        return
    if succeeds(PYTHON, "-m", "pip", "show", "torch"):
        return
    wanted, index = f"{TORCH}+{build}", f"{TORCH_INDEX}/{build}"
    say(f"{'an' if has_gpu else 'no'} NVIDIA GPU found, installing {wanted}")
    # pip's own sources come first, for mirrors and offline machines. PyPI has no such build, so a miss is silent.
    # torch's dependencies come with the project's, from the usual index.
    if succeeds(PYTHON, "-m", "pip", "install", *options, "--no-deps", wanted):
        return
    if pip_install(*options, "--no-deps", "--retries", "2", "--index-url", index, wanted):
        return
    say(
        f"could not get {wanted} from pip's sources or {index}. Falling back to the default build, which {drawback}. "
        "To avoid that, press Ctrl-C, install a build from https://pytorch.org/get-started in .venv and run again."
    )


def install_with_uv(*args: str) -> bool:
    """It takes seconds where pip takes minutes, but does not read pip's settings, so a failure is left to pip."""
    return pip_install("uv") and succeeds(
        PYTHON, "-m", "uv", "pip", "install", "--directory", ROOT, "--python", PYTHON, *args
    )


def set_up(extras: str) -> None:
    stamps = [VENV / f"installed-{extra}" for extra in extras.split(",")]
    # An editable install records the checkout's path, so a moved checkout needs a new one.
    wanted = hashlib.sha256(os.fsencode(ROOT) + (ROOT / "pyproject.toml").read_bytes()).hexdigest()
    if PYTHON.exists() and all(stamp.exists() and stamp.read_text() == wanted for stamp in stamps):
        return
    if not PYTHON.exists():
        # The packages may belong to a Python that has since been removed.
        for stale in VENV.glob("installed-*"):
            stale.unlink()
    create_venv()
    # The tests import few of the frameworks' modules, and compiling them all would take minutes.
    is_large = "frameworks" in extras
    options = ["--no-compile"] if is_large else []
    install_fitting_torch(*options)
    say(f"installing memsafe[{extras}], which can take a few minutes")
    project = ["--editable", f".[{extras}]"]
    if not (is_large and install_with_uv(*project)) and not pip_install(*options, *project):
        sys.exit("run.py: pip failed, for the reason above. Run the same command to try again.")
    for stamp in stamps:
        stamp.write_text(wanted)


def lint() -> int:
    # Run every check, so that one pass shows all there is to fix.
    checks = (["ruff", "check", "."], ["ruff", "format", "--check", "."], ["mypy"])
    return max(python("-m", *check) for check in checks)


def python_with_torch() -> str | Path | None:
    """The one in .venv or this one. A CUDA build is preferred."""
    for check in ("import torch; assert torch.version.cuda", "import torch"):
        for executable in (PYTHON, sys.executable):
            if succeeds(executable, "-c", check):
                return executable
    return None


def gpu() -> int:
    """Installs nothing where torch is already there, since GPU machines often reach no package index."""
    if not has_nvidia_gpu():
        say("there is no NVIDIA GPU here, so nothing was run")
        return 0
    if (executable := python_with_torch()) is None:
        set_up(EXTRAS["gpu"])
        executable = PYTHON
    if missing := [name for module, name in GPU_NEEDS.items() if not succeeds(executable, "-c", f"import {module}")]:
        sys.exit(
            f"run.py: packages are missing. Run `{executable} -m pip install {' '.join(missing)}`. With no network, "
            "`pip download` them on another machine, copy them here and add `--no-index --find-links FOLDER`."
        )
    return python(ROOT / "benchmarks" / "gpu.py", executable=executable)


def main(argv: list[str]) -> int:
    command, *args = argv or [""]
    if command in ("-h", "--help"):
        print(__doc__)
        return 0
    if command not in EXTRAS or (command in ("gpu", "lint", "frameworks") and args):
        say(f"expected one of the commands below, got {' '.join(argv) or 'none'}\n\n{__doc__}")
        return 2
    if sys.version_info < (3, 10):  # noqa: UP036 (this runs before pip can check the version)
        sys.exit(f"run.py: memsafe needs Python 3.10 or newer, and this is {platform.python_version()}.")
    if command == "gpu":
        return gpu()
    set_up(EXTRAS[command])
    if command == "example":
        # Stay in the caller's folder, which relative paths in the arguments refer to.
        return python(ROOT / "examples" / "fashion_mnist.py", *args, cwd=None)
    if command == "test":
        # A file's tests share their slow fixtures. Many tests wait, so three processes keep two cores busy. More
        # would upset the tests that measure.
        return python("-m", "pytest", "--numprocesses=3", "--dist=loadfile", "--no-loadscope-reorder", *args)
    return lint() if command == "lint" else 0


if __name__ == "__main__":
    try:
        sys.exit(main(sys.argv[1:]))
    except KeyboardInterrupt:
        sys.exit(130)
