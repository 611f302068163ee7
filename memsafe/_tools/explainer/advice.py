"""What each failure means, and its fixes in the order in which to try them.

These words end up in logs, so none of them may be a sign of a failure. A test holds that.
"""

from dataclasses import dataclass, replace
from typing import Literal

from memsafe._tools.explainer import causes
from memsafe._tools.explainer.causes import Cause

Kind = Literal[
    "cpu_allocator",
    "numpy_memory",
    "windows_commit",
    "shared_memory",
    "shm_removed",
    "shm_manager",
    "socket_path",
    "too_many_open_files",
    "cuda_oom",
    "mps_oom",
    "pinned_memory",
    "fork_failed",
    "worker_killed",
    "worker_exited",
    "worker_timeout",
    "missing_main_guard",
    "unpicklable",
    "cuda_fork",
    "fork_unsafe",
    "daemonic",
    "not_memory",
]


@dataclass(frozen=True)
class Advice:
    kind: Kind
    cause: str
    fixes: tuple[str, ...]
    causes: tuple[Cause, ...] = ()


_FEWER_WORKERS = "Lower num_workers and prefetch_factor, or let memsafe.DataLoader fit them to the memory there is."
_SMALLER_BATCH = "Lower batch_size, or make each sample smaller."
_FIND_LIMIT = "Run `memsafe doctor` to see which limit binds, and raise that one."
_PAGE_FILE = "`memsafe doctor --pagefile-script` prints a script that does it"
_FIND_GROWTH = "Watch for growth with `memsafe monitor`. Keep long lists in a memsafe.SharedList, and bound caches."
_NO_WORKERS = "Run once with num_workers=0, so that the real error is raised in your own process."
_NO_PINNING = "Set pin_memory=False. It adds pressure on RAM, and only speeds up copies to the GPU."
_GPU_BATCH = "Lower batch_size and accumulate gradients. memsafe.find_batch_size finds the largest that fits."
_GPU_NEIGHBOURS = "Look for other processes on this GPU (`nvidia-smi`), and give each rank a device of its own."
_KEPT_GRAPHS = "Keep no graphs alive: add up `loss.item()`, and evaluate under torch.no_grad()."
_HOST_FIXES = (
    _SMALLER_BATCH,
    _FEWER_WORKERS,
    _FIND_LIMIT,
    f"On Windows, enlarge the page file: {_PAGE_FILE}.",
)
_KILLED_FIXES = (
    _FEWER_WORKERS,
    _FIND_GROWTH,
    _SMALLER_BATCH,
    "Ask for more memory: `docker run --memory`, SLURM's `--mem` or the pod's limit. `memsafe doctor` shows the limit.",
)
_NO_SHM = "Use memsafe.DataLoader, whose batches have no name in /dev/shm and need no helper program."

CPU_ALLOCATOR = Advice(
    "cpu_allocator",
    "The system refused torch a block of main memory, not of GPU memory. This can happen with RAM free: Windows "
    "refuses at its commit limit (RAM plus page file), and Linux at `ulimit -v` or under strict overcommit.",
    _HOST_FIXES,
    causes.HOST_ALLOCATION,
)
HOST_ALLOCATION = Advice(
    "cpu_allocator",
    "The system refused Python or a library a block of main memory. This can happen with RAM free, at a commit or "
    "address-space limit.",
    _HOST_FIXES,
    causes.HOST_ALLOCATION,
)
MAPPED_FILE = Advice(
    "cpu_allocator",
    "The system refused to map a file or a block into memory. A private mapping counts in full against the commit and "
    "address-space limits, even where it is never read.",
    (_FIND_LIMIT, "Map the file read-only, or in parts.", "Add swap, which raises the commit limit."),
)
OVER_BUDGET = Advice(
    "cpu_allocator",
    "memsafe stopped before memory ran out: the least that it may run does not fit. Its message gives the figures.",
    (_SMALLER_BATCH, "Raise memory_budget, if you set one.", _FIND_LIMIT, _FIND_GROWTH),
)
WORKER_GREW = Advice(
    "cpu_allocator",
    "memsafe replaced a worker before its growth used up the memory, and the run went on. Workers grow through caches, "
    "leaks, and copies of the parent's Python objects.",
    (_FIND_GROWTH, "Raise memory_budget, if you set one.", _FIND_LIMIT),
)
LOWER_PLAN = Advice(
    "cpu_allocator",
    "Memory was short, so memsafe ran with less than was asked for. The run went on, perhaps more slowly.",
    ("Raise memory_budget, if you set one.", _FIND_LIMIT, _SMALLER_BATCH),
)
NEAR_LIMIT = Advice(
    "cpu_allocator",
    "memsafe's monitor saw a limit on main memory nearly full. Nothing had failed yet.",
    (_FIND_GROWTH, _FEWER_WORKERS, _FIND_LIMIT),
)
NUMPY = Advice(
    "numpy_memory",
    "The system refused NumPy the main memory for one array. Each worker makes arrays of its own, and arithmetic makes "
    "temporary copies.",
    (
        "Use a smaller dtype: float32 takes half of what float64 does, uint8 an eighth.",
        'Work on a part at a time. `np.load(path, mmap_mode="r")` reads only what is used.',
        *_HOST_FIXES[1:],
    ),
)
WINDOWS_COMMIT = Advice(
    "windows_commit",
    "Windows reached its commit limit, which is RAM plus the page file. Memory counts once it is reserved, so RAM may "
    "look half free. Each worker loads torch and a copy of the dataset again, and batches in flight count too.",
    (
        _FEWER_WORKERS,
        f"Enlarge the page file and restart: {_PAGE_FILE}.",
        "Close other programs, and Python processes that earlier runs left behind.",
        "A larger page file does not cure a leak. If commit keeps rising, find what grows with `memsafe monitor`.",
    ),
)
SHARED_MEMORY = Advice(
    "shared_memory",
    "/dev/shm, through which stock workers pass their batches, is most likely full. Docker gives it only 64 MiB.",
    (
        "Enlarge it: `docker run --shm-size=8g` or `--ipc=host`; on Kubernetes, mount an emptyDir with "
        "`medium: Memory` there.",
        "Use memsafe.DataLoader, whose batches need no room in /dev/shm.",
        "Lower num_workers, prefetch_factor or batch_size, and look for files that dead runs left in /dev/shm.",
    ),
    causes.SHARED_MEMORY,
)
MANY_MAPPINGS = Advice(
    "shared_memory",
    "A tensor could not be mapped from shared memory. Where it is small, the process has reached the kernel's limit on "
    "mappings: each tensor that it keeps from a stock worker holds one.",
    (
        "Clone the tensors that you keep from batches, and let the batches go.",
        "Use memsafe.DataLoader, which packs a batch into one mapping.",
        "Raise `vm.max_map_count`. For a large tensor, see which limit binds with `memsafe doctor`.",
    ),
)
SHM_REMOVED = Advice(
    "shm_removed",
    "A file in /dev/shm was deleted while the job still needed it. More room there would not help.",
    (
        "Run `loginctl enable-linger`, or have RemoveIPC=no set, so that a logout leaves your files alone.",
        'Do not call set_sharing_strategy("file_system"), which keeps such files longer. Raise `ulimit -n` instead.',
        _NO_SHM,
    ),
    causes.SHM_REMOVED,
)
SHM_MANAGER = Advice(
    "shm_manager",
    "torch could not start or reach the helper program that cleans up shared memory. It is used on macOS, and with "
    'set_sharing_strategy("file_system").',
    (
        "Set TMPDIR to a short path on a local disk that has room, such as /tmp.",
        "Make the helper executable with `chmod +x`, or install torch again.",
        "On Linux, leave the sharing strategy at its default.",
        _NO_SHM,
    ),
    causes.SHM_MANAGER,
)
SOCKET_PATH = Advice(
    "socket_path",
    "Processes pass tensors through a socket in the temporary folder, and a socket's path can have only 107 bytes "
    "(103 on macOS). Schedulers and build tools often set TMPDIR to a deep folder.",
    (
        "Set TMPDIR to a short path, such as /tmp, before Python starts.",
        "If the files must stay where they are, point TMPDIR at a short symbolic link to that folder.",
    ),
)
OPEN_FILES = Advice(
    "too_many_open_files",
    "The process ran out of file descriptors. Each tensor from a stock worker holds one for as long as it is kept, and "
    "so does each file that the dataset leaves open.",
    (
        "Raise the limit before you start Python: `ulimit -n 65536`, or as far as `ulimit -Hn` allows.",
        "Clone the tensors that you keep from batches, and close files in the dataset.",
        "Use memsafe.DataLoader, which needs no descriptor for each tensor.",
        'With the stock loader, call torch.multiprocessing.set_sharing_strategy("file_system"). It leaves files in '
        "/dev/shm after a crash.",
    ),
    causes.OPEN_FILES,
)
FEW_DESCRIPTORS = Advice(
    "too_many_open_files",
    "File descriptors were short, so memsafe ran with less than was asked for. The run went on, perhaps more slowly.",
    OPEN_FILES.fixes[:2],
)
GPU_ALLOCATOR = Advice(
    "cuda_oom",
    "The GPU had no room for a tensor. The loader's workers and the page file play no part in that.",
    (_GPU_BATCH, _KEPT_GRAPHS, "Use mixed precision (torch.autocast) or activation checkpointing.", _GPU_NEIGHBOURS),
)
GPU_RUNTIME = Advice(
    "cuda_oom",
    "The GPU's driver or one of its libraries found no free memory. What torch or another process holds is not free "
    "to them.",
    (_GPU_NEIGHBOURS, _GPU_BATCH, 'Load checkpoints with map_location="cpu".', _KEPT_GRAPHS),
)
GPU_LIBRARY = Advice(
    "cuda_oom",
    "cuBLAS, cuDNN or torch's allocator gave up. That is most often a full GPU, though the message does not say so.",
    (_GPU_BATCH, _GPU_NEIGHBOURS, "Run one step on the CPU, to rule out a bad index or shape."),
    causes.GPU_LIBRARY,
)
MPS = Advice(
    "mps_oom",
    "Apple's GPU had no room for a tensor. It shares its memory with the CPU, so workers and other programs count too.",
    (
        _SMALLER_BATCH,
        "Close other programs, and lower num_workers.",
        _KEPT_GRAPHS,
        "Call torch.mps.empty_cache() between phases. PYTORCH_MPS_HIGH_WATERMARK_RATIO=0.0 lifts the limit, but can "
        "freeze the machine.",
    ),
)
PINNING = Advice(
    "pinned_memory",
    "A batch could not be copied to page-locked main memory. That cannot be swapped out, and is scarce under Windows "
    "and WSL2. It is not the GPU's memory.",
    (_NO_PINNING, _FEWER_WORKERS, _SMALLER_BATCH),
)
CANNOT_PIN = Advice(
    "pinned_memory",
    "pin_memory=True met a tensor that is sparse, or already on the GPU.",
    ("Return CPU tensors from the dataset, and move them in the training loop.", _NO_PINNING),
)
PIN_THREAD_GONE = Advice(
    "pinned_memory",
    "The thread that pins batches died. Its own error was printed earlier, and is often a lack of descriptors.",
    (_NO_PINNING, "Explain the whole log, which should hold that error.", _FEWER_WORKERS),
    causes.PIN_THREAD_GONE,
)
FORK_WITHOUT_MEMORY = Advice(
    "fork_failed",
    "The system had no memory for a call, which is nearly always the fork that starts a worker. A fork must be able to "
    "commit a second copy of the parent's memory, although little of it is ever copied.",
    (
        "Set persistent_workers=True, so that workers are forked once, while the parent is small.",
        'Lower num_workers, or start them with multiprocessing_context="forkserver".',
        "Keep less in the parent: map large arrays from files.",
        "Add swap, or have `vm.overcommit_memory` relaxed. `memsafe doctor` shows the commit limit.",
    ),
)
PROCESS_LIMIT = Advice(
    "fork_failed",
    "The system refused a new process or thread: there are too many, or there is no room for a stack.",
    (
        "Lower num_workers, and set OMP_NUM_THREADS=1: threads count as processes.",
        "End processes that earlier runs left behind.",
        "Raise `ulimit -u`, or the container's `--pids-limit`. `memsafe doctor` shows the limit.",
    ),
    causes.PROCESS_LIMIT,
)
CANNOT_START = Advice(
    "fork_failed",
    "memsafe could not start a worker, most often for lack of memory, processes or descriptors. Its message says why.",
    ("Lower num_workers.", _FIND_LIMIT, "End processes that earlier runs left behind."),
)
WORKER_KILLED = Advice(
    "worker_killed",
    "A worker got SIGKILL, which nearly always means that the machine or the container ran out of memory. Workers grow "
    "through prefetched batches, leaks, and copies of the parent's Python objects.",
    _KILLED_FIXES,
    causes.KILLED,
)
PROGRAM_KILLED = Advice(
    "worker_killed",
    "The program got SIGKILL, which leaves no traceback. That usually means that the machine or the container ran out "
    "of memory, though a person or a scheduler can send it too.",
    _KILLED_FIXES,
    causes.KILLED,
)
OOM_KILLER = Advice(
    "worker_killed",
    "The machine, the container or the job ran out of main memory, and the system ended a process to free some.",
    _KILLED_FIXES,
)
WORKER_EXITED = Advice(
    "worker_exited",
    "A worker ended, and this message does not say why. The worker's own error, if it had one, was printed earlier.",
    (
        _NO_WORKERS,
        'On Windows and macOS, iterate over loaders only under `if __name__ == "__main__":`. `memsafe check` tests it.',
        "Rule out a lack of memory with `memsafe doctor`, and with fewer workers.",
    ),
    causes.WORKER_EXITED,
)
CUT_SHORT = Advice(
    "worker_exited",
    "A spawned worker got only part of its copy of the dataset, and ended. The parent's own error, if any, says why.",
    (
        "Keep the dataset object small: hold paths, and load or map the data in the worker. A memsafe.SharedList is "
        "not copied.",
        _NO_WORKERS,
    ),
    causes.CUT_SHORT,
)
WORKER_REPLACED = Advice(
    "worker_exited",
    "memsafe replaced the worker and made its batches again, so the run went on.",
    ("Explain the whole warning, whose first words say what became of the worker.",),
)
WORKER_CRASHED = Advice(
    "worker_exited",
    "A worker crashed in native code that the dataset calls. A handle opened before the fork, or a damaged file, is "
    "more likely than a lack of memory.",
    (
        "Run with num_workers=0 and `python -X faulthandler` to see where.",
        "Open files, databases and decoders in the worker, on first use.",
        'Try multiprocessing_context="spawn", which inherits no threads or handles.',
    ),
    causes.WORKER_CRASHED,
)
WORKER_STOPPED = Advice(
    "worker_exited",
    "A worker was told to stop, or gave up. That usually follows another failure, or the end of the job.",
    ("Explain the whole log, with the output of every rank.", _NO_WORKERS),
)
TIMEOUT = Advice(
    "worker_timeout",
    "No batch came within the loader's timeout. A worker is slow, stuck on an inherited lock, or swapping.",
    (
        "Raise timeout, or set it to 0. The first batch also waits for the workers to start.",
        "Time the dataset with num_workers=0, or see where a worker waits with `py-spy dump --pid PID`.",
        'For a deadlock, open files in the worker, or use multiprocessing_context="spawn".',
    ),
    causes.TIMEOUT,
)
SLOW_BATCH = Advice(
    "worker_timeout",
    "A worker took far longer than usual over a batch. It is slow, stuck on an inherited lock, or swapping.",
    ("Read the stack in memsafe's warning: its last lines show where the worker was.", *TIMEOUT.fixes[1:]),
    causes.TIMEOUT,
)
MISSING_GUARD = Advice(
    "missing_main_guard",
    "The script starts workers while it is being imported. Under spawn and forkserver (Windows, macOS, and Linux from "
    "Python 3.14) each worker imports it again, and so would start workers of its own.",
    (
        'Put the code that iterates over the loader under `if __name__ == "__main__":`.',
        "`memsafe check SCRIPT` finds the line, and `--fix` adds the guard.",
        "Or use num_workers=0.",
    ),
)
UNPICKLABLE = Advice(
    "unpicklable",
    "Something had to be pickled for another process, and could not be. Spawned workers get the dataset, collate_fn "
    "and worker_init_fn that way, so these may hold no lambda, local function, lock or open file.",
    (
        "Replace lambdas and local functions with module-level ones, or with functools.partial.",
        "Open files and connections in the worker, on first use, and not in `__init__`.",
        "Use memsafe.DataLoader, which can send lambdas and local classes, or num_workers=0.",
    ),
)
NOTHING_SENT = replace(UNPICKLABLE, causes=causes.NOTHING_SENT)
NOT_IMPORTABLE = Advice(
    "unpicklable",
    "A spawned worker could not import a class or a function by its name. It is defined in a notebook, or under the "
    "main guard, where the worker does not see it.",
    (
        "Define it at the top level of a .py file, and import it from there.",
        "Use memsafe.DataLoader, which sends such definitions to its workers, or num_workers=0.",
    ),
)
CUDA_FORK = Advice(
    "cuda_fork",
    "A forked worker used the GPU after its parent had. The GPU's state does not survive a fork.",
    (
        "Keep the dataset and collate_fn on the CPU, and move each batch to the GPU in the training loop.",
        'Where workers do need the GPU, use multiprocessing_context="spawn". Each then takes GPU memory of its own.',
        "Or use num_workers=0.",
    ),
)
FORK_UNSAFE = Advice(
    "fork_unsafe",
    "A forked worker used something that its parent had started, such as a client for S3, an event loop or a pool of "
    "threads. A fork copies the object, but not its threads.",
    (
        "Make the client or the connection in each worker, on first use, and not in `__init__`. With fsspec, pass "
        "skip_instance_cache=True there.",
        'Start the workers with multiprocessing_context="spawn" or "forkserver".',
        "Or use num_workers=0.",
    ),
)
FORK_WARNING = replace(
    FORK_UNSAFE,
    cause="A library saw a fork after it had started threads. Nothing had failed yet, but a worker may hang.",
)
SHARED_CONNECTION = replace(
    FORK_UNSAFE, cause="A worker got a garbled reply from a server or a database.", causes=causes.SHARED_CONNECTION
)
DAEMONIC = Advice(
    "daemonic",
    "A daemon process tried to start a process. Workers of a DataLoader, a Pool and Celery are daemons.",
    (
        "Use num_workers=0 in that process, and threads for parallel work inside a dataset.",
        "Start the outer processes with concurrent.futures.ProcessPoolExecutor, whose workers may have children.",
    ),
)
DATASET_ERROR = Advice(
    "not_memory",
    "This is not a lack of memory. The dataset or collate_fn raised an exception, and the worker passed it on.",
    ('Read the last lines under "Original Traceback": they show the code that failed.', _NO_WORKERS),
)
KERNEL_FAULT = Advice(
    "not_memory",
    "This is not a lack of memory. A GPU kernel failed, often on an index or a label that is out of range.",
    ("Run with CUDA_LAUNCH_BLOCKING=1, or on the CPU, to find the operation.",),
)
TIME_LIMIT = Advice(
    "not_memory",
    "This is not a lack of memory. The scheduler ended the job: its time was up, or another job took its place.",
    ("Ask for more time, or save checkpoints and resume from them.",),
)
OTHER_ERROR = Advice(
    "not_memory",
    "This is not a lack of memory, nor one of the known failures of a loader's workers.",
    ("Read the error's own message, and the last lines of its traceback.",),
)
NOTHING_FOUND = Advice(
    "not_memory",
    "There is no sign of a lack of memory, nor of a failure of a loader's workers.",
    ("If the program did fail, explain its whole output. Errors go to standard error, which `2>&1` captures.",),
)
