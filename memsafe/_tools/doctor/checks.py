"""Judges the machine's limits. Each check is a pure function of the facts."""

from collections.abc import Iterator

from memsafe._base.text import GIB, format_bytes, free_of
from memsafe._system import describe, remedy
from memsafe._tools.doctor.facts import Facts, Finding

_FULL_SHARE = 0.8
_COMPRESSED_SHARE = 0.1
_AMPLE_SHM_BYTES = GIB
# The usual default on Linux, and the limit at which stock loaders are seen to fail.
_FEW_OPEN_FILES = 1024
_FEW_PROCESSES = 256
_ENLARGE_PAGE_FILE = "`memsafe doctor --pagefile-script` prints a script that sets it to 1.5 to 3 times RAM."


def full_limits(facts: Facts) -> Iterator[Finding]:
    """A commit limit that is not enforced is not among the limits: Linux often runs far above it."""
    machine = facts.machine
    for limit in machine.limits:
        if _is_full(limit.headroom_bytes, limit.total_bytes):
            message = f"A limit is {1 - limit.headroom_bytes / limit.total_bytes:.0%} used: {describe(limit)}."
            fix = f"For more room, {remedy(limit)}."
            if limit.counts_commit:
                message += f" Allocations fail there, with {format_bytes(machine.ram_available_bytes)} of RAM free."
            if limit.name == "commit" and facts.page_files:
                fix += f" {_ENLARGE_PAGE_FILE}"
            yield Finding("commit" if limit.name == "commit" else "near_limit", message, fix)


def strict_overcommit(facts: Facts) -> Iterator[Finding]:
    machine = facts.machine
    for limit in machine.limits:
        if limit.name == "commit" and not facts.page_files and limit.total_bytes < machine.ram_total_bytes:
            yield Finding(
                "strict_overcommit",
                f"Linux enforces a commit limit of {format_bytes(limit.total_bytes)}, which is less than its "
                f"{format_bytes(machine.ram_total_bytes)} of RAM. Allocations and forks will fail while RAM is free.",
                f"For more room, {remedy(limit)}. `vm.overcommit_memory=0` ends the enforcement.",
            )


def page_file(facts: Facts) -> Iterator[Finding]:
    machine, settings, size_bytes = facts.machine, facts.page_files, facts.machine.swap_total_bytes
    if settings and size_bytes is None and not settings.system_managed:
        size_bytes = settings.initial_bytes
    if settings is None or size_bytes is None:
        return
    size, ram = format_bytes(size_bytes), format_bytes(machine.ram_total_bytes)
    reach_bytes = max(size_bytes, settings.maximum_bytes or 0)
    if settings.initial_bytes and size_bytes < 0.9 * settings.initial_bytes:
        message = f"The page file is set to {format_bytes(settings.initial_bytes)}, but has {size}."
        yield Finding("page_file", message, "Restart Windows. If that does not help, free room on its drive.")
    elif not size_bytes:
        message = f"There is no page file, so all programs together can reserve only the {ram} of RAM."
        yield Finding("page_file", message, f"Add one. {_ENLARGE_PAGE_FILE}")
    elif reach_bytes < machine.ram_total_bytes:
        most = f" and may grow to {format_bytes(reach_bytes)}" if reach_bytes > size_bytes else ""
        message = f"The page file is small: it has {size}{most}, beside {ram} of RAM."
        yield Finding("page_file", message, f"Enlarge it. {_ENLARGE_PAGE_FILE}")
    elif settings.disk_free_bytes is not None and size_bytes + settings.disk_free_bytes < machine.ram_total_bytes:
        message = f"The page file has {size}, and only {format_bytes(settings.disk_free_bytes)} of disk to grow into."
        yield Finding("page_file", message, "Free room on its drive, or put a page file on another one.")
    elif size_bytes < machine.ram_total_bytes and machine.binding.name == "commit":
        message = (
            f"The page file is small: it has {size}, and commit will run out before RAM does. Windows enlarges it, but "
            "often too slowly for workers that start together."
        )
        yield Finding("page_file", message, f"Give it a larger initial size. {_ENLARGE_PAGE_FILE}")


def memory_compression(facts: Facts) -> Iterator[Finding]:
    if (facts.compressed_bytes or 0) > _COMPRESSED_SHARE * facts.machine.ram_total_bytes:
        fix = "Close other programs, or use fewer workers."
        if facts.page_files:
            fix += " `Disable-MMAgent -MemoryCompression` trades it for paging to disk, and adds no commit."
        yield Finding(
            "memory_compression",
            f"Memory compression holds {format_bytes(facts.compressed_bytes)} of RAM, so RAM has been short. "
            "Unpacking pages takes CPU time from the workers.",
            fix,
        )


def shared_memory(facts: Facts) -> Iterator[Finding]:
    total_bytes, free_bytes = facts.machine.shm_total_bytes, facts.machine.shm_free_bytes
    if total_bytes is None or free_bytes is None:
        return
    effect = "Stock DataLoader workers die of a bus error when their batches fill it; memsafe's do not use it."
    if not total_bytes:
        yield Finding(
            "shared_memory",
            "There is no /dev/shm. Stock DataLoader workers cannot start without it; memsafe's batches do not use it.",
            "Run the container without `--ipc=none`, or mount a tmpfs there.",
        )
    elif total_bytes < min(_AMPLE_SHM_BYTES, facts.machine.ram_total_bytes // 4):
        yield Finding(
            "shared_memory",
            f"/dev/shm is small: it has {format_bytes(total_bytes)}. {effect}",
            "Use `docker run --shm-size=8g` or `--ipc=host`. On Kubernetes, mount an emptyDir with `medium: Memory`.",
        )
    elif _is_full(free_bytes, total_bytes):
        yield Finding(
            "shared_memory",
            f"/dev/shm has only {free_of(free_bytes, total_bytes)}. {effect}",
            "See what fills it with `du -ah /dev/shm`, and delete the files of runs that have ended.",
        )


def open_files(facts: Facts) -> Iterator[Finding]:
    most = facts.machine.open_files_limit
    if most is not None and most <= _FEW_OPEN_FILES:
        yield Finding(
            "open_files",
            f"A process may have only {most} open files. The stock DataLoader takes a file descriptor for each tensor "
            "that is in flight or kept.",
            "Run `ulimit -n 65536` before Python, or go as far as `ulimit -Hn` allows.",
        )


def processes(facts: Facts) -> Iterator[Finding]:
    most = facts.machine.process_limit
    if most is not None and most <= _FEW_PROCESSES:
        yield Finding(
            "process_limit",
            f"There may be only {most} processes, and on Linux each thread counts as one.",
            "Raise `ulimit -u`, or the limit of the container or job. Or use fewer workers and threads.",
        )


def gpus(facts: Facts) -> Iterator[Finding]:
    machine = facts.machine
    if machine.gpus and machine.cuda_available is False:
        yield Finding(
            "gpu_unused",
            "There is an NVIDIA GPU, but the installed torch was not built to use it.",
            "Install a CUDA build of torch.",
        )
    for gpu in machine.gpus:
        if gpu.total_bytes and gpu.free_bytes is not None and _is_full(gpu.free_bytes, gpu.total_bytes):
            yield Finding(
                "gpu_memory",
                f"GPU {gpu.index} has only {free_of(gpu.free_bytes, gpu.total_bytes)}.",
                "See who holds it with `nvidia-smi`, or choose another GPU with CUDA_VISIBLE_DEVICES.",
            )


def _is_full(free_bytes: int, total_bytes: int) -> bool:
    return total_bytes - free_bytes > _FULL_SHARE * total_bytes
