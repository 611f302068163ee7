"""The questions that each OS answers in its own way."""

from abc import ABC, abstractmethod

from memsafe._system.limits import Limit, ProcessUsage, Space


class Host(ABC):
    """One OS's probes. None of them raises, and the defaults suit an OS that lacks the thing asked about."""

    @abstractmethod
    def memory_limits(self) -> tuple[Limit, ...]:
        """Every memory limit that applies now, RAM first."""

    @abstractmethod
    def process_usage(self, pid: int) -> ProcessUsage | None:
        """What a process holds, or None if it has exited or cannot be read."""

    @abstractmethod
    def trim_heap(self) -> None:
        """Hand the C heap's freed blocks back to the OS, where the allocator can."""

    @abstractmethod
    def cpus(self) -> int:
        """How many CPUs the OS lets this process keep busy."""

    @abstractmethod
    def swap(self) -> Space: ...

    def swap_growth_bytes(self) -> int:
        """How much swap the system may add by itself, beyond what `swap` reports."""
        return 0

    def commit(self) -> Space:
        """The system's commit limit, whether or not it is enforced."""
        return Space()

    def shm(self) -> Space:
        return Space()

    def open_files_limit(self) -> int | None:
        return None

    def process_limit(self) -> int | None:
        return None

    def has_nvidia_driver(self) -> bool:
        """A cheap look that spares most machines from loading NVML."""
        return False

    def has_amd_driver(self) -> bool:
        return False
