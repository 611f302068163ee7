"""Sharpens advice with figures: those in a GPU's error message, and those of this machine."""

import re
from dataclasses import replace

from memsafe._base.text import format_bytes, free_of
from memsafe._system import Snapshot, describe, remedy
from memsafe._tools.explainer.advice import Advice, Kind
from memsafe._tools.explainer.phrases import leading_size_bytes, unwrapped

_MESSAGE_LENGTH = 1200
_SIZE = r"(\d[\d.]*(?:[KMGT]iB|bytes))"
# Below this share of the GPU, unused cache is ordinary rounding and a better allocator setting gains little.
_FRAGMENTED_SHARE = 0.05
_CROWDED_SHARE = 0.3
_HOST_KINDS = ("cpu_allocator", "numpy_memory")
_CHECK_SHAPES = "Check the shapes in the line that failed: a broadcast or a wrong size often makes a huge tensor."


def with_gpu_figures(advice: Advice, requested_bytes: int | None, message: str) -> Advice:
    """Tell a request that could never fit, a crowded GPU and fragmentation from a GPU that is simply full."""
    text = unwrapped(message[:_MESSAGE_LENGTH])

    def figure(*patterns: str) -> int | None:
        matches = (re.search(pattern, text) for pattern in patterns)
        return next((leading_size_bytes(match[1]) for match in matches if match), None)

    total_bytes = figure(f"totalcapaci?tyof{_SIZE}", f";{_SIZE}totalcapacity")  # torch 2.1 misspells it.
    free_bytes = figure(f"{_SIZE}(?:is)?free")
    used_bytes = figure(f"{_SIZE}(?:isallocatedby|alreadyallocated)")
    unused_bytes = figure(f"{_SIZE}(?:isreservedbyPyTorchbut|cached)")
    if not (requested_bytes and total_bytes) or free_bytes is None or used_bytes is None:
        return advice
    if unused_bytes is None:
        unused_bytes = max(0, (figure(f"{_SIZE}reservedintotal") or 0) - used_bytes)
    others_bytes = total_bytes - free_bytes - used_bytes - unused_bytes
    total = format_bytes(total_bytes)

    if requested_bytes > total_bytes:
        return _led_by(advice, f"That one tensor is larger than the whole GPU, which has {total}.", _CHECK_SHAPES)
    if others_bytes >= _CROWDED_SHARE * total_bytes:
        fact = f"{format_bytes(others_bytes)} of its {total} is held outside this process's tensors."
        return _led_by(advice, fact, advice.fixes[-1])
    if unused_bytes >= max(requested_bytes, _FRAGMENTED_SHARE * total_bytes):
        return _led_by(
            advice,
            f"Its memory is fragmented: torch holds {format_bytes(unused_bytes)} unused, in pieces that are too small.",
            "Set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True before Python starts (on Windows, which lacks it, "
            "max_split_size_mb:128), and vary tensor shapes less.",
        )
    return replace(advice, cause=f"{advice.cause} Tensors hold {format_bytes(used_bytes)} of its {total}.")


def on_this_machine(advice: Advice, requested_bytes: int | None, machine: Snapshot) -> Advice:
    if advice.kind not in _HOST_KINDS:
        return advice
    binding = machine.binding
    if requested_bytes and requested_bytes > machine.ram_total_bytes + (machine.swap_total_bytes or 0):
        fact = f"That one block is more than this machine's {format_bytes(machine.ram_total_bytes)} of RAM."
        return _led_by(advice, fact, _CHECK_SHAPES)
    if binding.counts_commit:
        fact = f"Here {describe(binding)}, while {format_bytes(machine.ram_available_bytes)} of RAM is free."
        return _led_by(advice, fact, f"For more room, {remedy(binding)}.")
    return advice


def machine_state(machine: Snapshot, kind: Kind) -> str:
    """The figures that bear on a kind of failure."""
    facts = [describe(machine.binding)]
    if machine.binding.name != "ram":
        facts.append(f"RAM has {free_of(machine.ram_available_bytes, machine.ram_total_bytes)}")
    if kind in ("windows_commit", "fork_failed") and machine.binding.name != "commit" and machine.commit_limit_bytes:
        facts.append(f"commit has {free_of(machine.commit_headroom_bytes, machine.commit_limit_bytes)}")
    if kind == "shared_memory" and machine.shm_total_bytes == 0:
        facts.append("there is no /dev/shm")
    elif kind == "shared_memory" and machine.shm_total_bytes:
        facts.append(f"/dev/shm has {free_of(machine.shm_free_bytes, machine.shm_total_bytes)}")
    if kind == "too_many_open_files" and machine.open_files_limit:
        facts.append(f"a process may open {machine.open_files_limit} files")
    if kind == "fork_failed" and machine.process_limit:
        facts.append(f"there may be {machine.process_limit} processes")
    if kind == "cuda_oom":
        facts += (f"GPU {gpu.index} has {free_of(gpu.free_bytes, gpu.total_bytes)}" for gpu in machine.gpus)
    return "; ".join(facts)


def _led_by(advice: Advice, fact: str, first_fix: str) -> Advice:
    """The figures have settled the cause, so no others are listed."""
    others = (fix for fix in advice.fixes if fix != first_fix)
    return replace(advice, cause=f"{advice.cause} {fact}", fixes=(first_fix, *others), causes=())
