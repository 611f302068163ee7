"""The words by which each failure is known. `phrases.py` says how they are matched."""

from dataclasses import dataclass
from enum import IntEnum

from memsafe._tools.explainer import advice
from memsafe._tools.explainer.advice import Advice
from memsafe._tools.explainer.phrases import Phrase


class Rank(IntEnum):
    """How near a sign is to the root cause. The highest in a log decides."""

    MENTION = 0
    """A warning, which the program survived, or an exception that is none of ours."""
    AFTERMATH = 1
    """What another process sees once something has failed."""
    FAILURE = 2
    """The failure itself, in words that may leave its reason to another line."""
    CAUSE = 3


@dataclass(frozen=True, eq=False)
class Sign:
    phrase: Phrase
    rank: Rank
    advice: Advice


_WORD_START = r"~(?<![^\W\d])~"
_NUMBER = r"~\W{0,200}\d+~"
_IS_137 = r"~[\s:=\"']{0,20}(?:137|-9)(?!\.?\d)~"
_KILLED = ("Killed", "Getötet", "Убито", "已杀死")  # The shell says it in the user's language.

_Table = dict[Advice, tuple[str, ...]]

_CAUSES: _Table = {
    advice.CPU_ALLOCATOR: (
        "memory: you tried to allocate {size}",
        "memory: you tried to reallocate {size}",
        "DefaultCPUAllocator: not enough memory",
        "DefaultCPUAllocator: can't allocate memory",
        "posix_memalign ... 12 vs 0",
        f"CPUAllocator.cpp{_NUMBER}~\\W{{0,200}}~data",
    ),
    advice.HOST_ALLOCATION: (
        "std::bad_alloc",
        "Error: bad allocation",
        "Insufficient memory) Failed to allocate {size}",
        "Failed to allocate {size} ... cv::OutOfMemoryError",
        "alloc of size {size} ... failed",
        "memory allocation of {size} ... bytes failed",
        "C error: out of memory",
        "Cannot allocate memory (os error 12)",
        "libgomp: Out of memory allocating {size}",
        "OpenBLAS ... Memory allocation still failed",
        "WinError 8",
        "WinError 14",
        "Not enough memory resources are available to",
        "Not enough storage is available to",
        "内存资源不足",
    ),
    advice.MAPPED_FILE: (
        "unable to mmap {size} ... bytes from file ... Cannot allocate memory",
        "unable to mmap memory: you tried to mmap {size}",
    ),
    advice.OVER_BUDGET: (
        "MemoryLimitError~(?=:)~",
        "but one worker and one batch need",
        "the workers hold ... more for the next batch",
        "not even a batch of 1 fits",
    ),
    advice.NUMPY: (
        "Unable to allocate {size} ... for an array",
        "MemoryError: Unable to allocate {size}",
        "Unable to allocate array with shape",
        "ArrayMemoryError",
    ),
    advice.WINDOWS_COMMIT: (
        "WinError 1455",
        "os error 1455",
        "Windows error 1455",
        "error code: <1455",
        "ERROR_COMMITMENT_LIMIT",
        "shared file mapping ... error code: <1450",
        "paging file is too small",
        "page file is too small",
        # A failed import gives the text in the user's language, and no number.
        "Auslagerungsdatei ist zu klein",
        "fichier de pagination est insuffisant",
        "archivo de paginaci ... es demasiado peque",
        "arquivo de pagina ... muito pequeno",
        "file di paging ... troppo piccolo",
        "Plik stronicowania jest za ma",
        "wisselbestand is te klein",
        "disk belleği dosyas ... çok küçük",
        "файл подкачки слишком мал",
        "页面文件太小",
        "分頁檔太小",
        "ページング ファイルが小さすぎる",
        "페이징 파일이 너무 작습니다",
    ),
    advice.SHARED_MEMORY: (
        "killed by signal: Bus error",
        "Unexpected bus error encountered in worker",
        "workers are out of shared memory",
        "insufficient shared memory",
        "unable to write to file </torch_",
        "unable to resize file </torch_",
        "unable to resize file <filename not specified",
        "unable to allocate shared memory(shm) for file",
        "unable to open shared memory object ... No space left",
        "No space left on device: '/dev/shm",
        "SemLock( ... No space left on device",
        "Error while creating shared memory segment",
        "failed to extend /dev/shm",
    ),
    advice.SHM_REMOVED: (
        "could not unlink the shared memory file",
        "could not unlink file /torch_",
        "could not unlink file /dev/shm",
        "in read-write mode: No such file or directory",
        "in read-only mode: No such file or directory",
        "No such file or directory: '/dev/shm/torch_",
        "No such file or directory: '/psm_",
        "SemLock._rebuild( ... No such file or directory",
    ),
    advice.SHM_MANAGER: (
        "torch_shm_manager at",
        "error executing torch_shm_manager",
        "no response from torch_shm_manager",
        "torch_shm_manager: error while loading",
        "torch_shm_manager: Permission denied",
        "Permission denied: ... torch_shm_manager",
        "random directory for manager socket",
        "Shared memory manager connection has timed out",
        "Shared memory manager didn't respond",
    ),
    advice.SOCKET_PATH: (
        "AF_UNIX path too long",
        "AF_UNIX path length cannot exceed",
        "socket path too long",
        "socket path is too long",
        "too long for Unix domain socket",
        "path must be shorter than SUN_LEN",
        "ipc path ... is longer than ... sockaddr_un",
    ),
    advice.FORK_UNSAFE: (
        "not fork-safe",
        "in progress in another thread when fork() was called",
        "process has forked and you cannot use this CoreFoundation",
        "fork() called from a process already using GNU OpenMP",
        "threading in combination with fork-based multiprocessing",
        "cannot be used after fork",
        "cannot be used after a fork",
        "cannot be used in a forked process",
    ),
    advice.OPEN_FILES: ("Too many open files", "Errno 24", "items of ancdata", "filedescriptor out of range in select"),
    advice.GPU_ALLOCATOR: (
        "out of memory. Tried to allocate {size}",
        "CUDA out of memory",
        "HIP out of memory",
        "XPU out of memory",
    ),
    advice.GPU_RUNTIME: (
        "CUDA error: out of memory",
        "CUDA error (2): out of memory",
        "HIP error: out of memory",
        "hipErrorOutOfMemory",
        "hipErrorMemoryAllocation",
        "cuda runtime error (2) : out of memory",
        "THCudaCheck FAIL ... error=2 : out of memory",
        "CUDA failed with error out of memory",
        "cuMemAlloc failed: out of memory",
        "RESOURCE_EXHAUSTED: Out of memory while trying to allocate {size}",
        "Cuda failure 'out of memory",
        "Cuda failure 2 'out of memory",
        "CUDA driver error: out of memory",
        "Triton Error [CUDA]: out of memory",
        "cudaErrorMemoryAllocation",
        "cudaMalloc failed: out of memory",
        "CUBLAS_STATUS_ALLOC_FAILED",
        "CUDNN_STATUS_ALLOC_FAILED",
        "CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
        "CUSOLVER_STATUS_ALLOC_FAILED",
        "CUSPARSE_STATUS_ALLOC_FAILED",
        "CUFFT_ALLOC_FAILED",
        "CURAND_STATUS_ALLOCATION_FAILED",
        "HIPBLAS_STATUS_ALLOC_FAILED",
        "miopenStatusAllocFailed",
        "UR_RESULT_ERROR_OUT_OF_DEVICE_MEMORY",
        "Allocation on device ... would exceed allowed memory ... Requested {size}",
        "OutOfMemoryError: Allocation on device",
        "OutOfMemoryError: Out of memory allocating {size}",
        "OOM when allocating tensor",
        "Could not allocate tensor with {size} ... not enough GPU video memory",
    ),
    advice.MPS: (
        "MPS backend out of memory ... Tried to allocate {size}",
        "MPS backend out of memory",
        "Error: Invalid buffer size: {size}",
        "Failed to allocate private MTLBuffer for size {size}",
        "kIOGPUCommandBufferCallbackErrorOutOfMemory",
    ),
    advice.PINNING: (
        "cudaHostAlloc ... out of memory",
        "cudaHostRegister ... out of memory",
        "cudaMallocHost ... out of memory",
        "to allocate pinned memory",
    ),
    advice.CANNOT_PIN: ("only dense CPU tensors can be pinned", "only CPU memory can be pinned"),
    advice.MISSING_GUARD: (
        "attempt has been made to start a new process",
        "has finished its bootstrapping phase",
        "freeze_support() line can be omitted",
        "forgotten to use the proper idiom",
        "not going to be frozen to produce",
        "missing __main__ guard",
    ),
    advice.UNPICKLABLE: (
        "Can't pickle",
        "cannot pickle",
        "cannot be pickled",
        "cannot be passed between processes or pickled",
        "Error: cannot serialize ... object",
        "Tried to serialize object ... which does not have",
        "Can't get local object",
        "PicklingError~(?<!UnpicklingError)(?=:)~",
        "should only be shared between processes through inheritance",
        "Cowardly refusing to serialize non-leaf tensor",
        "no default __reduce__ due to non-trivial",
        "cannot be converted to a Python object for pickling",
        "Pickling of ... instances is not enabled",
    ),
    advice.NOT_IMPORTABLE: (
        "Can't get attribute ... on <module",
        "module '__mp_main__' has no attribute",
        "module '__main__' has no attribute",
    ),
    advice.CUDA_FORK: (
        "Cannot re-initialize ... in forked subprocess",
        "CUDA error: initialization error",
        "CUDA error (3): initialization error",
        "cuda runtime error (3) : initialization error",
        "THCudaCheck FAIL ... error=3 : initialization error",
        "CUDA driver error: initialization error",
        "Cuda failure 'initialization error",
        "cudaErrorInitializationError",
    ),
    advice.FORK_WITHOUT_MEMORY: ("Errno 12", "fork: Cannot allocate memory"),
    advice.PROCESS_LIMIT: (
        "os.fork() ... Resource temporarily unavailable",
        "popen_fork.py ... Resource temporarily unavailable",
        "fork_exec( ... Resource temporarily unavailable",
        "fork: retry: Resource temporarily unavailable",
        "fork: Resource temporarily unavailable",
        "can't start new thread",
        "Thread creation failed: Resource temporarily unavailable",
        "pthread_create ... Resource temporarily unavailable",
        "std::system_error ... Resource temporarily unavailable",
        "unable to allocate necessary resources for OMP thread",
    ),
    advice.DAEMONIC: (
        "daemonic processes are not allowed",
        "this is a daemonic process",
        "which a daemonic one may not",
    ),
    advice.OOM_KILLER: (
        "out of memory: Killed process",
        "out of memory: Kill process",
        "invoked oom-killer",
        "oom-kill:constraint",
        r"Detected~\W{0,200}[1-9]\d*\W{0,200}~oom-kill event",
        "killed by the OOM killer",
        "Failed with result 'oom-kill",
        "cgroup out-of-memory handler",
        "Exceeded job memory limit",
        "Exceeded step memory limit",
        r"srun: error: ... task~s?[\W\d]{1,200}~Out Of Memory",
        f"Job{_NUMBER} ... exceeded memory limit",
        "State: OUT_OF_MEMORY",
        "OUT_OF_MEMORY 0:125",  # SLURM's `sacct`, which may cut the state short.
        "OUT_OF_ME+ 0:125",
        "PBS: job killed: ... mem ... exceeded limit",
        "killed by YARN for exceeding ... memory limits",
        "TERM_MEMLIMIT",
        r"OOMKilled~(?!\W*(?:false|0\s))~",
        "due to the node running low on memory",
        "node was low on resource: memory",
        "crashed after using all available RAM",
        "notebook tried to allocate more memory than is available",
        "use an instance type with more memory",
    ),
}

_FAILURES: _Table = {
    advice.HOST_ALLOCATION: (
        _WORD_START + r"MemoryError~(?-i:(?<!error)(?<!ERROR))(?=[:(\"]|[ \t\r│|]*$)~",
        "Caught MemoryError in",
        "ArrowMemoryError",
        "Cannot allocate memory",
        "Memory allocation failed",
        "Failed to allocate memory for requested buffer of size {size}",
        "Failed to allocate memory",
        "Could not allocate bytes object",
        "Cannot recover from MemoryErrors",
        "PytorchStreamReader failed ... allocation failed",
        "Error: out of memory",
        "Error: not enough memory",
        f"DataLoader worker (pid{_NUMBER}~\\W{{0,200}}~could not allocate memory",
        "DataLoader worker could not allocate memory",
        "DataLoader worker needed more than memory_budget",
        "ran out of memory while loading the dataset",
    ),
    advice.GPU_RUNTIME: ("torch.OutOfMemoryError", "GPU out of memory"),
    advice.WORKER_KILLED: ("killed by signal: Killed", "killed by signal: 9", "killed by signal: SIGKILL"),
    advice.PROGRAM_KILLED: (
        *(rf"~(?:^|(?<=[\r\]])|(?<=: ))[ \t]*~`{word}`~(?=(?:: 9)?[ \t]*\r?$)~" for word in _KILLED),
        r"~(?:: line \d+: +\d+|\[\d+\][+-]?) +~`Killed`~(?=[ :])~",
        r"~(?:zsh:|\[\d+\][ +-]+\d+) ~`killed `",
        f"exit code{_IS_137}",
        f"exit status{_IS_137}",
        f"exited with code{_IS_137}",
        f"return code{_IS_137}",
        "Signal 9 (SIGKILL",
        "signal 9: SIGKILL",
        "signal 9 (Killed",
        "Signals.SIGKILL: 9",
        "with signal SIGKILL",
        "by signal SIGKILL",
        "by signal 9",
        "killed by SIGKILL",
        "SIGKILL(-9",
    ),
    advice.DATASET_ERROR: ("Caught ... in DataLoader worker process",),
    advice.KERNEL_FAULT: (
        "an illegal memory access was encountered",
        "device-side assert triggered",
        "error: misaligned address",
        r"thread~[\W\d]{7,200}~Assertion",
    ),
    advice.TIME_LIMIT: ("CANCELLED AT ... DUE TO TIME LIMIT", "CANCELLED AT ... DUE TO PREEMPTION"),
}

_AFTERMATH: _Table = {
    advice.PINNING: ("Error in pin memory thread",),
    advice.PIN_THREAD_GONE: ("Pin memory thread exited unexpectedly",),
    advice.TIMEOUT: ("DataLoader timed out after",),
    advice.WORKER_CRASHED: (
        "Unexpected segmentation fault encountered in worker",
        "Unexpected floating-point exception encountered in worker",
        "killed by signal: Segmentation fault",
        "killed by signal: Illegal instruction",
        "killed by signal: Floating point exception",
    ),
    advice.WORKER_STOPPED: ("DataLoader worker ... by signal: Terminated", "DataLoader worker ... by signal: Abort"),
    advice.WORKER_EXITED: (
        f"DataLoader worker (pid(s){_NUMBER}",
        f"DataLoader worker (pid{_NUMBER} ... exited",
        f"DataLoader worker (pid{_NUMBER} ... stopped answering",
        f"DataLoader worker (pid{_NUMBER}~\\W{{0,200}}~is killed by signal~(?!\\W*(?:Segm|Ill|Float|Term|Abort))~",
        "DataLoader worker (pid ... exited unexpectedly",
        "process pool was terminated abruptly",
        "ForkingPickler(file, protocol).dump(obj) ... BrokenPipeError",
    ),
    advice.NOTHING_SENT: ("pickle.load(from_parent) ... Ran out of input",),
    advice.CUT_SHORT: ("pickle.load(from_parent) ... pickle data was truncated",),
    advice.SHARED_MEMORY: ("unable to open shared memory object", "Bus error (core dumped"),
    advice.WINDOWS_COMMIT: (
        "Couldn't open shared file mapping",
        "Couldn't open shared event",
        "Couldn't map view of shared file",
        "WinError 1450",
    ),
    advice.CANNOT_START: ("cannot start a DataLoader worker",),
    advice.MAPPED_FILE: ("failed to map segment from shared object",),
    advice.GPU_LIBRARY: (
        "CUBLAS_STATUS_NOT_INITIALIZED when calling cublasCreate",
        "runtime error : resource allocation failed",
        "cublas runtime error : library not initialized",
        "Unable to find a valid cuDNN algorithm to run convolution",
        "no valid convolution algorithms available in CuDNN",
        "NVML_SUCCESS ... INTERNAL ASSERT FAILED ... CUDACachingAllocator",  # While it gathers the figures of an OOM.
    ),
}

_MENTIONS: _Table = {
    advice.OTHER_ERROR: (r"`Error`~(?<=\wError)(?=:|\r?$)~", r"`Exception`~(?=:|\r?$)~"),
    advice.FORK_WARNING: (
        "MongoClient opened before fork",
        "os.fork() is incompatible with multithreaded code",
        "use of fork() may lead to deadlocks",
        "Using fork() can cause Polars to deadlock",
        "process just got forked, after parallelism has already been used",
        "calling into gRPC, skipping fork() handlers",
    ),
    # memsafe's own warnings.
    advice.WORKER_GREW: ("restarting a worker that has grown by",),
    advice.WORKER_REPLACED: ("A new one will redo its batches",),
    advice.LOWER_PLAN: (
        f"prefetching{_NUMBER} ... For more",
        f"at once, not{_NUMBER} ... For more",
        f"workers share{_NUMBER} ... For more",
        "stopping idle persistent workers until the next epoch",
    ),
    advice.PINNING: ("not pinning: the driver refused",),
    advice.FEW_DESCRIPTORS: ("For more, raise ulimit -n",),
    advice.CANNOT_START: ("for this epoch, since a worker cannot start",),
    advice.SLOW_BATCH: (f"has spent{_NUMBER} ... s on one batch", "took more than sample_timeout"),
    advice.NEAR_LIMIT: (f"the binding memory limit is{_NUMBER} ... used",),
}

SIGNS = tuple(
    Sign(Phrase(source), rank, entry)
    for rank, table in zip(Rank, (_MENTIONS, _AFTERMATH, _FAILURES, _CAUSES), strict=True)
    for entry, sources in table.items()
    for source in sources
)
