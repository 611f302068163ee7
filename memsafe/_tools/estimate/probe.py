"""The caller's hold on real steps: each order gets a process of its own, and none is left running."""

import multiprocessing
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import cloudpickle
import torch

from memsafe._base.text import MIB
from memsafe._core.estimate import NOTHING, counted, expected_worker
from memsafe._runtime.failures import was_killed
from memsafe._system import memory_limits, snapshot, torch_has_gpu_support, trim_heap
from memsafe._system.confinement import FORK_IS_SAFE
from memsafe._system.processes import describe_exit
from memsafe._tools.estimate import child
from memsafe._tools.estimate.child import Failure, OutOfMemory
from memsafe._tools.estimate.orders import RecordOrder, RunOrder
from memsafe._tools.estimate.step import BadStep, Step
from memsafe._tools.estimate.target import Target
from memsafe._tools.estimate.tensors import held_bytes

_POLL_SECONDS = 0.01
_RESERVED_SHARE, _MOST_RESERVED_BYTES = 0.02, 256 * MIB
"""Of the headroom at the start. A probe that eats into it is stopped."""
_COMMAND = "from memsafe._tools.estimate.child import run_fresh; run_fresh()"
_SIGNS_OF_SHORTAGE = ("bad_alloc", "MemoryError", "annot allocate memory", "Out of memory", "paging file")


class Probe:
    def __init__(self, step: Step, target: Target, device: str) -> None:
        """`device` is where the steps will run."""
        self._step, self._target, self._device = step, target, device
        machine = snapshot()
        # A fork is quick, shares the caller's torch and needs no pickling. But CUDA and autograd's threads for it do
        # not survive one, and under a commit limit it would be charged the whole caller again. A CUDA build starts
        # those threads for a trace even with no GPU.
        self._forks = (
            FORK_IS_SAFE
            and multiprocessing.get_start_method(allow_none=True) in (None, "fork")
            and not multiprocessing.current_process().daemon
            and machine.cuda_available is False
            and not (step.trains and torch_has_gpu_support())
            and all(each.device.type in ("cpu", "meta") for each in step.weights())
            and not any(limit.name == "commit" for limit in machine.limits)
        )

    def __enter__(self) -> "Probe":
        self._folder = Path(tempfile.mkdtemp(prefix="memsafe"))
        return self

    def __exit__(self, *_: object) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)

    def room_bytes(self) -> int:
        """The largest total that a probe has room for, beside the caller and its copy of the model."""
        try:
            free_bytes = Target.read(self._device, None).available_bytes
        except ValueError:  # A GPU that reports no memory, whose capacity the caller has stated.
            return self._target.available_bytes
        if self._device != "cpu":  # The probe cannot use the context and the cache that the caller's reading counts.
            in_use = torch.cuda.is_initialized() and torch.cuda.memory_reserved(self._device)
            return torch.cuda.mem_get_info(self._device)[0] if in_use else free_bytes
        if self._forks:  # Weights that no optimizer writes to stay shared.
            return free_bytes + held_bytes(
                each for each in self._step.weights() if each.is_cpu and not (self._step.trains and each.requires_grad)
            )
        interpreter = expected_worker(False, torch_has_gpu_support(), NOTHING)
        return free_bytes - counted(interpreter, snapshot().binding.counts_commit)

    def ask(self, order: RecordOrder | RunOrder) -> object:
        """The order's result, `OutOfMemory` or a `Failure`."""
        answer_path, log_path = self._folder / child.ANSWER, self._folder / "log"
        answer_path.unlink(missing_ok=True)
        (self._folder / child.ORDER).write_bytes(pickle.dumps(order))
        trim_heap()
        exit_code = self._run_forked() if self._forks else self._run_fresh(log_path)
        if exit_code == 0 and answer_path.exists():
            answer = pickle.loads(answer_path.read_bytes())
            if isinstance(answer, Failure) and answer.is_bad_step:
                raise BadStep(answer.summary)
            if isinstance(answer, Failure) and self._forks and "fork" in answer.summary:  # Some library has refused it.
                self._forks = False
                return self.ask(order)
            return answer
        log = log_path.read_text(errors="replace")[-2000:] if log_path.exists() else ""
        if exit_code is None or was_killed(exit_code) or any(sign in log for sign in _SIGNS_OF_SHORTAGE):
            return OutOfMemory()
        return Failure(f"The process that ran real steps {describe_exit(exit_code)}", log, crashed=True)

    def _run_forked(self) -> int | None:
        arguments = self._folder, os.getpid(), self._step, self._target
        context: Any = multiprocessing.get_context("fork")
        process = context.Process(target=child.run_forked, args=arguments, daemon=True)
        try:
            process.start()
            return _watch(lambda: process.exitcode)
        finally:
            if process.pid is not None:
                process.kill()
                process.join()
            process.close()

    def _run_fresh(self, log_path: Path) -> int | None:
        if not (job_path := self._folder / child.JOB).exists():
            try:  # By value, so that lambdas and a script's or a notebook's classes travel too.
                torch.save((self._step, self._target), job_path, pickle_module=cloudpickle, pickle_protocol=4)
            except (pickle.PicklingError, TypeError, AttributeError, RuntimeError) as error:
                raise TypeError(
                    f"cannot pickle the model, the batch, the loss or the optimizer for real steps in another process: "
                    f"{error}. Leave that member out in `__getstate__`, or create it on first use."
                ) from error
        arguments = self._folder, os.getpid(), torch.get_num_threads(), self._device
        command = [sys.executable, "-c", _COMMAND, *map(str, arguments)]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(os.path.abspath(each) for each in sys.path)}
        with (
            log_path.open("wb") as log,
            subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=environment) as process,
        ):
            try:
                return _watch(process.poll)
            finally:
                process.kill()
                process.wait()


def _watch(exit_code: Callable[[], int | None]) -> int | None:
    """None if the process has to be stopped because the machine is all but full."""
    reserved_bytes = {
        limit.name: min(limit.headroom_bytes * _RESERVED_SHARE, _MOST_RESERVED_BYTES) for limit in memory_limits()
    }
    while (code := exit_code()) is None:
        if any(limit.headroom_bytes < reserved_bytes.get(limit.name, 0) for limit in memory_limits()):
            return None
        time.sleep(_POLL_SECONDS)
    return code
