"""Everything that is known about the machine at one moment."""

from collections.abc import Sequence
from dataclasses import dataclass

from memsafe._base.text import Tabular, count, free_of
from memsafe._system import cpus, cuda, nvml, ranks
from memsafe._system.current import host
from memsafe._system.limits import Limit, Space, binding, describe
from memsafe._system.nvml import Gpu

_LABELS = {"ram": "RAM", "cgroup": "cgroup", "commit": "commit", "job": "job object", "address_space": "address space"}


@dataclass(frozen=True, kw_only=True)
class Snapshot(Tabular):
    """The machine as this process sees it. None means unknown, or that this system has no such limit."""

    limits: tuple[Limit, ...]
    """Every memory limit that is enforced. RAM is always one."""
    commit_limit_bytes: int | None = None
    """Reported even where it is not enforced, and so is not in `limits`."""
    commit_headroom_bytes: int | None = None
    swap_total_bytes: int | None = None
    swap_free_bytes: int | None = None
    shm_total_bytes: int | None = None
    shm_free_bytes: int | None = None
    open_files_limit: int | None = None
    process_limit: int | None = None
    usable_cpus: int = 1
    local_ranks: int = 1
    cuda_available: bool | None = None
    gpus: tuple[Gpu, ...] = ()

    @property
    def binding(self) -> Limit:
        """The limit with the least headroom."""
        return binding(self.limits)

    @property
    def headroom_bytes(self) -> int:
        """How much more this process can use before it meets a limit."""
        return self.binding.headroom_bytes

    @property
    def ram_total_bytes(self) -> int:
        return self._ram.total_bytes

    @property
    def ram_available_bytes(self) -> int:
        """Free RAM plus cache that can be dropped. Inside a container this is the host's figure."""
        return self._ram.headroom_bytes

    @property
    def _ram(self) -> Limit:
        return next(limit for limit in self.limits if limit.name == "ram")

    def _rows(self) -> Sequence[tuple[str, str]]:
        rows = [("headroom", f"{_LABELS[self.binding.name]} binds: {describe(self.binding)}")]
        for limit in self.limits:
            scope = ", for each process" if limit.per_process else ""
            rows.append((_LABELS[limit.name], free_of(limit.headroom_bytes, limit.total_bytes) + scope))
        if self.commit_limit_bytes is not None and all(limit.name != "commit" for limit in self.limits):
            rows.append(("commit", free_of(self.commit_headroom_bytes, self.commit_limit_bytes) + ", not enforced"))
        rows.append(("swap", free_of(self.swap_free_bytes, self.swap_total_bytes)))
        if self.shm_total_bytes is not None:
            rows.append(("/dev/shm", free_of(self.shm_free_bytes, self.shm_total_bytes)))
        for label, most in (("open files", self.open_files_limit), ("processes", self.process_limit)):
            if most is not None:
                rows.append((label, f"at most {most}"))
        rows.append(("CPUs", f"{self.usable_cpus} usable, {count(self.local_ranks, 'rank')} on this node"))
        rows.append(("CUDA", {True: "available", False: "not available", None: "unknown"}[self.cuda_available]))
        rows.extend((f"GPU {gpu.index}", _gpu_summary(gpu)) for gpu in self.gpus)
        return rows


def snapshot() -> Snapshot:
    """Read this machine's memory limits, CPUs and GPUs, without importing torch or initialising CUDA."""
    limits = host.memory_limits()
    enforced = (Space(limit.total_bytes, limit.headroom_bytes) for limit in limits if limit.name == "commit")
    commit = next(enforced, None) or host.commit()
    swap, shm, gpus = host.swap(), host.shm(), nvml.gpus()
    return Snapshot(
        limits=limits,
        commit_limit_bytes=commit.total_bytes,
        commit_headroom_bytes=commit.free_bytes,
        swap_total_bytes=swap.total_bytes,
        swap_free_bytes=swap.free_bytes,
        shm_total_bytes=shm.total_bytes,
        shm_free_bytes=shm.free_bytes,
        open_files_limit=host.open_files_limit(),
        process_limit=host.process_limit(),
        usable_cpus=cpus.usable_cpus(),
        local_ranks=ranks.local_ranks(),
        cuda_available=cuda.cuda_available(gpus),
        gpus=gpus or (),
    )


def _gpu_summary(gpu: Gpu) -> str:
    memory = "memory unknown" if gpu.total_bytes is None else free_of(gpu.free_bytes, gpu.total_bytes)
    load = "" if gpu.utilization_percent is None else f", {gpu.utilization_percent}% busy"
    return f"{gpu.name or 'unknown model'}, {memory}{load}"
