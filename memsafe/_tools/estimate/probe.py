"""Real steps in a process that may run out of memory, and that sees to it that it is the only one that does."""

import functools
import multiprocessing
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

import torch

from memsafe._base.out_of_memory import suggests_out_of_memory
from memsafe._base.text import MIB
from memsafe._core.estimate import NOTHING, counted, expected_worker
from memsafe._system import snapshot, torch_has_gpu_support, trim_heap
from memsafe._system.confinement import FORK_IS_SAFE, cap_growth
from memsafe._system.processes import describe_exit, share_one_heap, was_killed
from memsafe._tools.estimate.batches import BadStep
from memsafe._tools.estimate.step import Step
from memsafe._tools.estimate.target import Target
from memsafe._tools.estimate.tensors import held_bytes
from memsafe._tools.shared.child import Died, GuardedChild, OutOfTime
from memsafe._tools.shared.child_main import BadInput, OutOfMemory, Raised, TaskContext
from memsafe._tools.shared.copying import Copy

_T = TypeVar("_T")
_RESERVED_SHARE, _MOST_RESERVED_BYTES = 0.02, 256 * MIB


@dataclass(frozen=True)
class StepFailure:
    summary: str
    details: str
    crashed: bool = False


def summarise(error: BaseException | Raised) -> str:
    name, text = (error.type_name, error.message) if isinstance(error, Raised) else (type(error).__name__, str(error))
    return f"{name}: {next(iter(text.strip().splitlines()), '')}"[:300]


class Probe:
    def __init__(self, step: Step, target: Target, device: str) -> None:
        """`device` is where the steps will run."""
        self._step, self._target, self._device = step, target, device
        machine = snapshot()
        # A fork is quick, shares the caller's torch and needs no pickling. But CUDA and autograd's threads for it do
        # not survive one, and under a commit limit it would be charged the whole caller again. A CUDA build starts
        # those threads for a trace even with no GPU.
        forks = (
            FORK_IS_SAFE
            and multiprocessing.get_start_method(allow_none=True) in (None, "fork")
            and not multiprocessing.current_process().daemon
            and machine.cuda_available is False
            and not (step.trains and torch_has_gpu_support())
            and all(each.device.type in ("cpu", "meta") for each in step.weights())
            and not any(limit.name == "commit" for limit in machine.limits)
        )
        members = {"model": step.model, "batch": step.batch, "loss": step.loss, "optimizer": step.optimizer}
        members |= {"step": step.forward, "what makes the batches": step.make_batch}
        self._child = GuardedChild(
            "a real step",
            Copy(step, members, gpu_device=device),
            "fork" if forks else "exec",
            prepare=share_one_heap,
            reserved_bytes=lambda headroom_bytes: min(headroom_bytes * _RESERVED_SHARE, _MOST_RESERVED_BYTES),
        )

    def __enter__(self) -> "Probe":
        self._child.__enter__()
        return self

    def __exit__(self, *_: object) -> None:
        self._child.__exit__()

    def room_bytes(self) -> int:
        """The largest total that a probe has room for, beside the caller and its copy of the model."""
        try:
            free_bytes = Target.read(self._device, None).available_bytes
        except ValueError:  # A GPU that reports no memory, whose capacity the caller has stated.
            return self._target.available_bytes
        if self._device != "cpu":  # The probe cannot use the context and the cache that the caller's reading counts.
            in_use = torch.cuda.is_initialized() and torch.cuda.memory_reserved(self._device)
            return torch.cuda.mem_get_info(self._device)[0] if in_use else free_bytes
        if self._child.start_method == "fork":  # Weights that no optimizer writes to stay shared.
            return free_bytes + held_bytes(
                each for each in self._step.weights() if each.is_cpu and not (self._step.trains and each.requires_grad)
            )
        interpreter = expected_worker(False, torch_has_gpu_support(), NOTHING)
        return free_bytes - counted(interpreter, snapshot().binding.counts_commit)

    def run(self, steps: Callable[[Step, Target], _T]) -> _T | OutOfMemory | StepFailure:
        trim_heap()
        answer = self._child.run(functools.partial(_run_confined, steps, self._target, torch.get_num_threads()))
        assert not isinstance(answer, OutOfTime)
        if isinstance(answer, Died):
            if was_killed(answer.exit_code) or suggests_out_of_memory(answer.output):
                return OutOfMemory()
            return StepFailure(
                f"The process that ran real steps {describe_exit(answer.exit_code)}", answer.output, True
            )
        if not isinstance(answer, Raised):
            return answer
        if suggests_out_of_memory(answer.message):
            return OutOfMemory()
        if self._child.start_method == "fork" and "fork" in summarise(answer):  # Some library has refused it.
            self._child.start_method = "exec"
            return self.run(steps)
        return StepFailure(summarise(answer), answer.traceback)


def _run_confined(steps: Callable[[Step, Target], _T], target: Target, threads: int, step: Step, _: TaskContext) -> _T:
    def run() -> _T:
        if torch.get_num_threads() != threads:
            torch.set_num_threads(threads)
        if not target.is_cuda:  # CUDA reserves far more than it uses.
            torch.ones(1 << 20).sum()  # Starts the threads, whose stacks are reserved and hardly touched.
            # In a Kubernetes pod, the OOM killer takes every process, so it is better that it never comes.
            cap_growth(snapshot().headroom_bytes)
        return steps(step, target)

    try:
        # OpenMP's pool belongs to the thread that made it, and does not survive a fork. A new thread makes a new one.
        return ThreadPoolExecutor(1).submit(run).result()
    except BadStep as error:
        raise BadInput(error) from None
