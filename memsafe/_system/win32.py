"""The Windows structures and calls that `windows.py` reads. A call that fails gives None.

Fields have fixed widths and Microsoft's names, so that they can be checked against its headers on any OS.
"""

import ctypes
import sys
from ctypes import byref, c_int32, c_int64, c_size_t, c_uint32, c_uint64, c_void_p, sizeof
from functools import cache
from typing import Any, TypeVar

from memsafe._system.limits import ProcessUsage

JOB_OBJECT_LIMIT_ACTIVE_PROCESS = 0x8
JOB_OBJECT_LIMIT_PROCESS_MEMORY = 0x100
JOB_OBJECT_LIMIT_JOB_MEMORY = 0x200
JOB_OBJECT_CPU_RATE_CONTROL_ENABLE = 0x1
JOB_OBJECT_CPU_RATE_CONTROL_HARD_CAP = 0x4
JOB_OBJECT_CPU_RATE_CONTROL_MIN_MAX_RATE = 0x10

_PROCESS_QUERY_LIMITED_INFORMATION = 0x1000
_SYNCHRONIZE = 0x100000
_WAIT_TIMEOUT = 0x102
_CURRENT_PROCESS = c_void_p(-1)  # What GetCurrentProcess returns. It needs no closing.

_BOOL, _DWORD, _HANDLE, _POINTER = c_int32, c_uint32, c_void_p, c_void_p
# Each call's result, then its arguments.
_PROTOTYPES = {
    "CloseHandle": (_BOOL, _HANDLE),
    "GlobalMemoryStatusEx": (_BOOL, _POINTER),
    "K32EnumPageFilesW": (_BOOL, _POINTER, _POINTER),
    "K32GetPerformanceInfo": (_BOOL, _POINTER, _DWORD),
    "K32GetProcessMemoryInfo": (_BOOL, _HANDLE, _POINTER, _DWORD),
    "OpenProcess": (_HANDLE, _DWORD, _BOOL, _DWORD),
    "QueryInformationJobObject": (_BOOL, _HANDLE, c_int32, _POINTER, _DWORD, _POINTER),
    "WaitForSingleObject": (_DWORD, _HANDLE, _DWORD),
}


class MemoryStatus(ctypes.Structure):
    """MEMORYSTATUSEX. Its "page file" figures are really commit."""

    _fields_ = (
        ("dwLength", c_uint32),
        ("dwMemoryLoad", c_uint32),
        ("ullTotalPhys", c_uint64),
        ("ullAvailPhys", c_uint64),
        ("ullTotalPageFile", c_uint64),
        ("ullAvailPageFile", c_uint64),
        ("ullTotalVirtual", c_uint64),
        ("ullAvailVirtual", c_uint64),
        ("ullAvailExtendedVirtual", c_uint64),
    )


class Performance(ctypes.Structure):
    """PERFORMANCE_INFORMATION. Sizes are in pages."""

    _fields_ = (
        ("cb", c_uint32),
        ("CommitTotal", c_size_t),
        ("CommitLimit", c_size_t),
        ("CommitPeak", c_size_t),
        ("PhysicalTotal", c_size_t),
        ("PhysicalAvailable", c_size_t),
        ("SystemCache", c_size_t),
        ("KernelTotal", c_size_t),
        ("KernelPaged", c_size_t),
        ("KernelNonpaged", c_size_t),
        ("PageSize", c_size_t),
        ("HandleCount", c_uint32),
        ("ProcessCount", c_uint32),
        ("ThreadCount", c_uint32),
    )


class ProcessMemory(ctypes.Structure):
    """PROCESS_MEMORY_COUNTERS_EX2. `PagefileUsage` is the commit charge, touched or not."""

    _fields_ = (
        ("cb", c_uint32),
        ("PageFaultCount", c_uint32),
        ("PeakWorkingSetSize", c_size_t),
        ("WorkingSetSize", c_size_t),
        ("QuotaPeakPagedPoolUsage", c_size_t),
        ("QuotaPagedPoolUsage", c_size_t),
        ("QuotaPeakNonPagedPoolUsage", c_size_t),
        ("QuotaNonPagedPoolUsage", c_size_t),
        ("PagefileUsage", c_size_t),
        ("PeakPagefileUsage", c_size_t),
        ("PrivateUsage", c_size_t),
        ("PrivateWorkingSetSize", c_size_t),
        ("SharedCommitUsage", c_uint64),
    )

    def usage(self) -> ProcessUsage:
        """Before the updates of September 2023 there is no private working set. The other two figures bound it."""
        private_bytes = self.PrivateWorkingSetSize or min(self.WorkingSetSize, self.PagefileUsage)
        return ProcessUsage(private_bytes, self.PagefileUsage)

    def bytes_below_peak(self) -> int:
        """Commit alone falls when untouched memory is freed, and the working set alone when Windows trims it."""
        return max(
            0, int(min(self.PeakWorkingSetSize - self.WorkingSetSize, self.PeakPagefileUsage - self.PagefileUsage))
        )


class PageFile(ctypes.Structure):
    """ENUM_PAGE_FILE_INFORMATION. Sizes are in pages."""

    _fields_ = (
        ("cb", c_uint32),
        ("Reserved", c_uint32),
        ("TotalSize", c_size_t),
        ("TotalInUse", c_size_t),
        ("PeakUsage", c_size_t),
    )


class JobInformation(ctypes.Structure):
    """A structure that `QueryInformationJobObject` fills."""

    information_class: int


class JobLimits(JobInformation):
    """JOBOBJECT_EXTENDED_LIMIT_INFORMATION, with its basic limits written in line."""

    information_class = 9
    _fields_ = (
        ("PerProcessUserTimeLimit", c_int64),
        ("PerJobUserTimeLimit", c_int64),
        ("LimitFlags", c_uint32),
        ("MinimumWorkingSetSize", c_size_t),
        ("MaximumWorkingSetSize", c_size_t),
        ("ActiveProcessLimit", c_uint32),
        ("Affinity", c_size_t),
        ("PriorityClass", c_uint32),
        ("SchedulingClass", c_uint32),
        ("IoInfo", c_uint64 * 6),
        ("ProcessMemoryLimit", c_size_t),
        ("JobMemoryLimit", c_size_t),
        ("PeakProcessMemoryUsed", c_size_t),
        ("PeakJobMemoryUsed", c_size_t),
    )


class JobMemory(JobInformation):
    """JOBOBJECT_MEMORY_USAGE_INFORMATION. The SDK leaves it out, but Microsoft's container runtime relies on it."""

    information_class = 28
    _fields_ = (("JobMemory", c_uint64), ("PeakJobMemoryUsed", c_uint64))


class JobProcesses(JobInformation):
    """JOBOBJECT_BASIC_PROCESS_ID_LIST."""

    information_class = 3
    _fields_ = (
        ("NumberOfAssignedProcesses", c_uint32),
        ("NumberOfProcessIdsInList", c_uint32),
        ("ProcessIdList", c_size_t * 1024),
    )


class JobCpuRate(JobInformation):
    """JOBOBJECT_CPU_RATE_CONTROL_INFORMATION. Rates are in ten-thousandths of the whole machine."""

    information_class = 15
    _fields_ = (("ControlFlags", c_uint32), ("CpuRate", c_uint32))

    @property
    def MaxRate(self) -> int:
        """It lies in a union, over the upper half of `CpuRate`."""
        return int(self.CpuRate) >> 16


_Information = TypeVar("_Information", bound=JobInformation)


def memory_status() -> MemoryStatus | None:
    status = MemoryStatus(dwLength=sizeof(MemoryStatus))
    return status if _kernel32().GlobalMemoryStatusEx(byref(status)) else None


def performance() -> Performance | None:
    result = Performance(cb=sizeof(Performance))
    return result if _kernel32().K32GetPerformanceInfo(byref(result), sizeof(result)) else None


def job(structure: type[_Information]) -> _Information | None:
    """A fact about the innermost job that this process is in."""
    result = structure()
    found = _kernel32().QueryInformationJobObject(None, result.information_class, byref(result), sizeof(result), None)
    return result if found else None


def process_memory(pid: int) -> ProcessMemory | None:
    kernel32 = _kernel32()
    handle = c_void_p(kernel32.OpenProcess(_PROCESS_QUERY_LIMITED_INFORMATION | _SYNCHRONIZE, False, pid))
    if not handle:
        return None
    try:
        # A process that has exited can be opened for as long as anyone holds a handle to it.
        if kernel32.WaitForSingleObject(handle, 0) != _WAIT_TIMEOUT:
            return None
        return _memory_of(handle)
    finally:
        kernel32.CloseHandle(handle)


def own_memory() -> ProcessMemory:
    """All zeros if the call fails."""
    return _memory_of(_CURRENT_PROCESS) or ProcessMemory()


def _memory_of(process: c_void_p) -> ProcessMemory | None:
    for size_bytes in (sizeof(ProcessMemory), ProcessMemory.PrivateUsage.offset):  # Then the oldest form.
        counters = ProcessMemory(cb=size_bytes)
        if _kernel32().K32GetProcessMemoryInfo(process, byref(counters), size_bytes):
            return counters
    return None


def page_files() -> list[PageFile] | None:
    found = []

    def collect(_context: int, page_file: "ctypes._Pointer[PageFile]", _name: int) -> bool:
        found.append(PageFile.from_buffer_copy(page_file.contents))
        return True

    # 64-bit Windows, the only kind that torch runs on, has one calling convention.
    callback = ctypes.CFUNCTYPE(_BOOL, _POINTER, ctypes.POINTER(PageFile), _POINTER)(collect)
    return found if _kernel32().K32EnumPageFilesW(callback, None) else None


def minimize_heap() -> None:
    _library("ucrtbase")._heapmin()


@cache
def _kernel32() -> Any:
    kernel32 = _library("kernel32")
    for name, (result, *arguments) in _PROTOTYPES.items():
        function = getattr(kernel32, name)
        function.restype, function.argtypes = result, arguments
    return kernel32


@cache
def _library(name: str) -> Any:
    """Our own instance: prototypes set on `ctypes.windll` would be shared with every other package."""
    if sys.platform == "win32":
        return ctypes.WinDLL(name)
    raise OSError(f"{name} exists only on Windows")
