"""The words of many versions and libraries, as logs deform them. The cases are model-written and model-labelled."""

import json
import random
import textwrap
import typing

import pytest

from memsafe import explain
from memsafe._base.text import GIB, KIB, MIB
from memsafe._tools.explainer import advice

WORKER = "RuntimeError: DataLoader worker"
CAUGHT = "Caught {} in DataLoader worker process 2.\nOriginal Traceback (most recent call last):\n"
IN_PIN_THREAD = (
    "RuntimeError: Caught RuntimeError in pin memory thread for device 1.\n"
    "Original Traceback (most recent call last):\n"
    '  File "torch/utils/data/_utils/pin_memory.py", line 64, in pin_memory\n    return data.pin_memory(device)\n'
)
EXITED = f"{WORKER} (pid(s) 311, 312) exited unexpectedly"
CPU = "RuntimeError: [enforce fail at alloc_cpu.cpp:114] data. DefaultCPUAllocator: "
NUMPY = "numpy._core._exceptions._ArrayMemoryError: Unable to allocate {} for an array with shape (9,)"
GUARD = (
    "RuntimeError:\n        An attempt has been made to start a new process before the\n"
    "        current process has finished its bootstrapping phase."
)

# A text, or a text with the size that it asks for.
WORDINGS = {
    "cpu_allocator": [
        (f"{CPU}not enough memory: you tried to allocate 8589934593 bytes.", 8589934593),
        (f"{CPU}can't allocate memory: you tried to allocate 4096 bytes. Error code 12 (Cannot allocate memory)", 4096),
        f"{CPU}not enough memory: you tried to allocate %dGB. Buy new RAM!0",
        ("RuntimeError: $ Torch: not enough memory: you tried to allocate 9GB. Buy new RAM!", 9 * GIB),
        "RuntimeError: $ Torch: not enough memory: you tried to allocate 0GB. Buy new RAM!",
        "MemoryError",
        "MemoryError: std::bad_alloc",
        "RuntimeError: bad allocation",
        "terminate called after throwing an instance of 'std::bad_alloc'",
        (
            "cv2.error: alloc.cpp:73: error: (-4:Insufficient memory) Failed to allocate 777600 bytes in function",
            777600,
        ),
        ("pyarrow.lib.ArrowMemoryError: realloc of size 1073741824 failed", GIB),
        ("memory allocation of 2048 bytes failed", 2048),
        ("RuntimeError: unable to mmap 5000000 bytes from file <model.bin>: Cannot allocate memory (12)", 5000000),
        "    mm = mmap.mmap(fid.fileno(), bytes, access=acc)\nOSError: [Errno 12] Cannot allocate memory",
        "OSError: [Errno 12] Not enough space",
        "OSError: [WinError 8] Not enough memory resources are available to process this command",
        "ImportError: DLL load failed: Not enough storage is available to process this command.",
        "OSError: [Errno 12] Cannot allocate memory: 'images/7.jpg'",
        "av.error.MemoryError: [Errno 12] Cannot allocate memory",
        '  File "rows.py", line 3, in read\n    return file.read()\nOSError: [Errno 12] Cannot allocate memory',
        "OSError: Can't read data (memory allocation failed for raw data chunk)",
        ("libgomp: Out of memory allocating 4096 bytes", 4096),
        ("Status Message: Failed to allocate memory for requested buffer of size 1073741824", GIB),
        "RuntimeError: Could not allocate bytes object!",
        "MemoryError: " + CAUGHT.format("MemoryError"),
        "memsafe.MemoryLimitError: memory_budget is 1 MiB, but one worker and one batch need 20 MiB",
    ],
    "numpy_memory": [
        (NUMPY.format("2.50 GiB"), 2560 * MIB),
        (NUMPY.format("384. MiB"), 384 * MIB),
        (NUMPY.format("8.00 PiB"), 8 << 50),
        (NUMPY.format("1.00e+03 KiB"), 1000 * KIB),
        "MemoryError: Unable to allocate array with shape (50000, 50000) and data type float64",
    ],
    "windows_commit": [
        'OSError: [WinError 1455] Nem elég nagy a lapozófájl. Error loading "C:\\torch\\lib\\shm.dll"',
        "ImportError: DLL load failed while importing _C: The paging file is too small for this operation to complete.",
        "ImportError: DLL load failed: Die Auslagerungsdatei ist zu klein, um diesen Vorgang durchzuführen.",
        "ImportError: DLL load failed: Il file di paging è troppo piccolo per essere completato.",
        "ImportError: DLL load failed: Файл подкачки слишком мал для завершения операции.",
        "ImportError: DLL load failed: 页面文件太小",
        "RuntimeError: Couldn't map view of shared file <torch_51_7_0>, error code: <1455>",
        "OSError: unknown words (os error 1455)",
    ],
    "shared_memory": [
        f"{WORKER} (pid 7) is killed by signal: Bus error.",
        "ERROR: Unexpected bus error encountered in worker. This might be caused by insufficient shared memory (shm).",
        "RuntimeError: unable to write to file </torch_12_345>",
        "RuntimeError: unable to allocate shared memory(shm) for file </torch_1_2_3>: No space left on device (28)",
        ("RuntimeError: unable to mmap 64 bytes from file </torch_1_2_65000>: Cannot allocate memory (12)", 64),
        "    sl = self._semlock = _multiprocessing.SemLock(\nOSError: [Errno 28] No space left on device",
    ],
    "too_many_open_files": [
        "RuntimeError: received 0 items of ancdata",
        "OSError: [Errno 24] Zu viele offene Dateien: 'a.png'",
        "RuntimeError: Too many open files. Communication with the workers is no longer possible.",
        "RuntimeError: unable to open shared memory object </torch_1_2_3> in read-write mode: Too many open files (24)",
    ],
    "cuda_oom": [
        ("torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 1.50 GiB. GPU 0 has a total", 1536 * MIB),
        ("RuntimeError: CUDA out of memory. Tried to allocate 512 bytes (GPU 0; 4.00 GiB total capacity", 512),
        ("torch.OutOfMemoryError: HIP out of memory. Tried to allocate 20.00 MiB.", 20 * MIB),
        ("torch.OutOfMemoryError: XPU out of memory. Tried to allocate 2.00 GiB.", 2 * GIB),
        "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate more than 1EB memory.",
        "torch.AcceleratorError: CUDA error: out of memory",
        "RuntimeError: cuda runtime error (2) : out of memory at THCStorage.cu:58",
        "RuntimeError: CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "RuntimeError: cuDNN error: CUDNN_STATUS_ALLOC_FAILED",
        "RuntimeError: Native API failed. Native API returns: 39 (UR_RESULT_ERROR_OUT_OF_DEVICE_MEMORY)",
        "ncclUnhandledCudaError: Call to CUDA function failed.\nLast error:\nCuda failure 2 'out of memory'",
        'RuntimeError: NVML_SUCCESS == r INTERNAL ASSERT FAILED at "c10/cuda/CUDACachingAllocator.cpp":830',
        "THCudaCheck FAIL file=THCStorage.cu line=66 error=2 : out of memory",
        "RuntimeError: CUDA failed with error out of memory",
        "pycuda._driver.MemoryError: cuMemAlloc failed: out of memory",
        "MemoryError: std::bad_alloc: out_of_memory: CUDA error at: cuda_memory_resource.hpp",
        ("XlaRuntimeError: RESOURCE_EXHAUSTED: Out of memory while trying to allocate 1073741824 bytes.", GIB),
        ("cupy.cuda.memory.OutOfMemoryError: Out of memory allocating 1,073,741,824 bytes", GIB),
    ],
    "mps_oom": [
        (
            "RuntimeError: MPS backend out of memory (MPS allocated: 8.00 GB, other allocations: 1.00 GB, max "
            "allowed: 9.07 GB). Tried to allocate 256.00 MB on private pool.",
            256 * MIB,
        ),
        ("RuntimeError: Invalid buffer size: 20.00 GB", 20 * GIB),
        ("failed assertion `Failed to allocate private MTLBuffer for size 1073741824", GIB),
    ],
    "pinned_memory": [
        IN_PIN_THREAD + "RuntimeError: CUDA error: out of memory",
        IN_PIN_THREAD + "RuntimeError: CUDA error: invalid argument",
        "RuntimeError: cuda runtime error (2) : out of memory at THCCachingHostAllocator.cpp:278",
        "RuntimeError: cannot pin 'torch.cuda.FloatTensor' only dense CPU tensors can be pinned",
        "RuntimeError: Pin memory thread exited unexpectedly",
    ],
    "fork_failed": [
        "    self.pid = os.fork()\n               ^^^^^^^^^\nOSError: [Errno 12] Cannot allocate memory",
        "    self.pid = os.fork()\nBlockingIOError: [Errno 11] Resource temporarily unavailable",
        "OSError: [Errno 12] Cannot allocate memory",
        '  File "dataloader.py", line 9, in __init__\n    w.start()\nOSError: [Errno 12] Cannot allocate memory',
        "RuntimeError: can't start new thread",
        "OpenBLAS blas_thread_init: pthread_create failed for thread 31 of 64: Resource temporarily unavailable",
        "OMP: Error #34: System unable to allocate necessary resources for OMP thread:",
    ],
    "worker_killed": [
        f"{WORKER} (pid 88) is killed by signal: Killed. ",
        f"{WORKER} (pid 88) is killed by signal: Killed: 9.",
        f"{WORKER} (pid 88) is killed by signal: Killed (SIGKILL). That signal usually means that memory ran out.",
        "Epoch 3\nKilled",
        "job.sh: line 12: 40211 Killed                  python train.py",
        "Process finished with exit code 137 (interrupted by signal 9: SIGKILL)",
        "[8123.4] Memory cgroup out of memory: Killed process 4021 (python) total-vm:9000000kB, anon-rss:2000000kB",
        "slurmstepd: error: Detected 2 oom-kill event(s) in StepId=5.batch.",
        "slurmstepd: error: Detected 1 oom_kill event in StepId=5.0. Some of the step tasks have been OOM Killed.",
        "slurmstepd: error: Job 7518 exceeded memory limit (626359956 > 512000000), being killed",
        "4021   train   gpu   OUT_OF_MEMORY   0:125",
        "=>> PBS: job killed: mem 8400000kb exceeded limit 8000000kb",
        "Reason: Evicted\nMessage: The node was low on resource: memory.",
        "Your notebook tried to allocate more memory than is available. It has restarted.",
        "srun: error: node7: tasks 0-3: Out Of Memory",
        "    Last State:     Terminated\n      Reason:       OOMKilled",
        "  traceback : Signal 9 (SIGKILL) received by PID 4021",
        "failed (exitcode: -9) local_rank: 0 (pid: 4021) of binary: python",
        "ProcessExitedException: process 0 terminated with signal SIGKILL",
        "subprocess.CalledProcessError: Command 'train' died with <Signals.SIGKILL: 9>.",
    ],
    "shm_removed": [
        "RuntimeError: unable to open shared memory object </torch_4_5> in read-write mode: No such file or directory",
        f"  what():  could not unlink the shared memory file /torch_7\n{WORKER} (pid 5) is killed by signal: Aborted.",
        "FileNotFoundError: [Errno 2] No such file or directory: '/psm_0a1b2c3d'",
        "    self._semlock = _multiprocessing.SemLock._rebuild(*state)\nFileNotFoundError: No such file or directory",
    ],
    "shm_manager": [
        'RuntimeError: no response from torch_shm_manager at "/env/torch/bin/torch_shm_manager"',
        CAUGHT.format("RuntimeError") + 'RuntimeError: torch_shm_manager at "/env/bin/m": Invalid argument',
        "RuntimeError: Shared memory manager connection has timed out",
    ],
    "socket_path": [
        "    self._socket.bind(address)\nOSError: AF_UNIX path too long\nRuntimeError: DataLoader timed out after 5 s",
        "OSError: AF_UNIX path length cannot exceed 107 bytes: '/scratch/a/plasma_store'",
    ],
    "fork_unsafe": [
        CAUGHT.format("RuntimeError") + "RuntimeError: This class is not fork-safe",
        f"objc[9]: +[NSSet initialize] may have been in progress in another thread when fork() was called.\n{EXITED}",
        "Terminating: fork() called from a process already using GNU OpenMP, this is unsafe.",
        CAUGHT.format("OperationalError") + "psycopg2.OperationalError: SSL error: decryption failed or bad record mac",
        "UserWarning: MongoClient opened before fork.",
    ],
    "worker_exited": [
        EXITED,
        "    self = reduction.pickle.load(from_parent)\n_pickle.UnpicklingError: pickle data was truncated",
        f"{WORKER} (pid 5) exited unexpectedly with exit code 1. Details are lost due to multiprocessing.",
        f"{WORKER} (pid 5) is killed by signal: Segmentation fault.",
        f"{WORKER} (pid 5) is killed by signal: Terminated.",
        f"{WORKER} (pid 5) exited with code 1 before it could load anything; its own error is above. A spawned worker "
        'imports the main module again, so code that iterates over a loader must be under `if __name__ == "__main__":`',
    ],
    "worker_timeout": ["RuntimeError: DataLoader timed out after 0.5 seconds"],
    "missing_main_guard": [
        GUARD,
        "MissingGuardError: train.py:31: missing __main__ guard. `fit(loader)` starts DataLoader workers",
    ],
    "unpicklable": [
        "_pickle.PicklingError: Can't pickle <function <lambda> at 0x7f>: attribute lookup <lambda> on __main__ failed",
        "AttributeError: Can't get local object 'main.<locals>.collate'",
        "TypeError: cannot pickle '_thread.lock' object",
        "TypeError: cannot pickle `dataset.file` to send it to a worker process",
        "NotImplementedError: pool objects cannot be passed between processes or pickled",
        "TypeError: cannot serialize '_io.BufferedReader' object",
        "TypeError: h5py objects cannot be pickled",
        "AttributeError: Can't get attribute 'Rows' on <module '__main__' (built-in)>",
        "    self = reduction.pickle.load(from_parent)\nEOFError: Ran out of input",
    ],
    "cuda_fork": [
        "RuntimeError: " + CAUGHT.format("RuntimeError") + "RuntimeError: CUDA error: initialization error",
        "RuntimeError: Cannot re-initialize XPU in forked subprocess. To use XPU with multiprocessing, you must use",
    ],
    "daemonic": ["AssertionError: daemonic processes are not allowed to have children"],
    "not_memory": [
        "FileNotFoundError: " + CAUGHT.format("FileNotFoundError"),
        "RuntimeError: CUDA error: device-side assert triggered",
        IN_PIN_THREAD + "RuntimeError: CUDA error: an illegal memory access was encountered",
        "RuntimeError: CUDA error: CUBLAS_STATUS_EXECUTION_FAILED when calling `cublasSgemm`",
        "RuntimeError: more than one element of the written-to tensor refers to a single memory location",
        "triton.runtime.errors.OutOfResources: out of resource: shared memory, Required: 131072",
        "OSError: [Errno 28] No space left on device: 'checkpoint.pt'",
        "ImportError: libgomp.so.1: cannot allocate memory in static TLS block",
        "OSError: [Errno 24] inotify instance limit reached",
        "OSError: [Errno 122] Disk quota exceeded",
        "OSError: [WinError 145] The directory is not empty",
        "OSError: [WinError 87] The parameter is incorrect",
        "BlockingIOError: [Errno 11] Resource temporarily unavailable",
        "_pickle.UnpicklingError: invalid load key, 'v'.",
        "EOFError: Ran out of input",
        "TimeoutError: The read operation timed out",
        "Process finished with exit code 1370",
        '"OOMKilled": false,',
        "retry_on_cuda_out_of_memory: true",
        "step 1455 error 137 memory 1455 MiB, 12 workers killed the baseline",
        "UserWarning: 'pin_memory' argument is set as true but no accelerator is found",
    ],
}
# torch 0.4 to 1.x, and the libraries of that time.
THC = "THCudaCheck FAIL file=/pytorch/aten/src/THC/{}.cpp line=50 error={}"
OLD_WORDINGS = {
    "cpu_allocator": [
        ("RuntimeError: $ Torch: unable to mmap memory: you tried to mmap 39GB. at THAllocator.cpp:382", 39 * GIB),
        "RuntimeError: [enforce fail at CPUAllocator.cpp:56] posix_memalign(&data, gAlignment, nbytes) == 0. 12 vs 0",
        "RuntimeError: [enforce fail at ..\\c10\\core\\CPUAllocator.cpp:62] data.",
        'MemoryError: Traceback (most recent call last):\n  File "dataloader.py", line 106, in _worker_loop',
    ],
    "windows_commit": ["RuntimeError: Couldn't open shared event: <torch_71_92_event>, error code: <2>"],
    "shared_memory": ["RuntimeError: $ Torch: unable to mmap memory: you tried to mmap 0GB. at THAllocator.c:317"],
    "cuda_oom": [
        "RuntimeError: CUDA error (2): out of memory",
        "RuntimeError: cublas runtime error : resource allocation failed at THCGeneral.cpp:216",
        "RuntimeError: cublas runtime error : library not initialized at THCGeneral.cpp:216",
        "RuntimeError: no valid convolution algorithms available in CuDNN",
        "RuntimeError: HIP error: hipErrorOutOfMemory",
        "RuntimeError: std::bad_alloc: temporary_buffer::allocate: get_temporary_buffer failed",
    ],
    "pinned_memory": [
        THC.format("THCCachingHostAllocator", "2 : out of memory"),
        "TypeError: cannot pin 'torch.cuda.FloatTensor' only CPU memory can be pinned",
    ],
    "worker_exited": [
        "ERROR: Unexpected floating-point exception encountered in worker.",
        f"{WORKER} (pid(s) ...) exited unexpectedly",
    ],
    "missing_main_guard": [
        "Attempt to start a new process before the current process has finished its bootstrapping phase"
    ],
    "unpicklable": [
        "TypeError: can't pickle Environment objects",
        "TypeError: self.ptr cannot be converted to a Python object for pickling",
        'RuntimeError: Pickling of "dlib.detector" instances is not enabled',
    ],
    "cuda_fork": [
        THC.format("THCGeneral", "3 : initialization error"),
        "RuntimeError: cuda runtime error (3) : initialization error at THCGeneral.cpp:74",
        "RuntimeError: CUDA error (3): initialization error (check_status at CUDAHooks.cpp:36)",
    ],
    "not_memory": [
        THC.format("THCGeneral", "38 : no CUDA-capable device is detected"),
        THC.format("THCGeneral", "30 : unknown error"),
        "RuntimeError: cublas runtime error : the GPU program failed to execute at THCBlas.cu:249",
        "block: [4,0,0], thread: [127,0,0] Assertion `srcIndex < srcSelectDimSize` failed.\n"
        "RuntimeError: cublas runtime error : resource allocation failed at THCGeneral.cpp:250",
        "RuntimeError: $ Torch: invalid memory size -- maybe an overflow? at THGeneral.c:188",
    ],
}
OWN = "train.py:9: MemsafeWarning: "
REDONE = ". A new one will redo its batches. The indices, their order and the workers' seeds are unchanged"
OWN_WORDINGS = {
    "cpu_allocator": [
        f"{OWN}restarting a worker that has grown by 120 MiB: memory_budget is 300 MiB. Look for a cache or a leak",
        f"{OWN}a DataLoader worker (pid 8) could not allocate memory{REDONE}",
        f"{OWN}prefetching 2 batches, not 16. Each takes 90 MiB and memory_budget is 1 GiB. For more, raise it.",
        f"{OWN}running 2 workers at once, not 8. Each takes 90 MiB and memory_budget is 1 GiB. For more, raise it.",
        f"{OWN}8 workers share 1 process. Each takes 900 MiB and memory_budget is 1 GiB. For more, raise it.",
        f"{OWN}stopping idle persistent workers until the next epoch. This container has 9 MiB free of 2 GiB.",
        f"{OWN}the binding memory limit is 85% used: this container has 300 MiB free of 2 GiB.",
        "memory_budget is 1 MiB, but one worker and one batch need 20 MiB",
        "the workers hold 1 GiB and need 90 MiB more for the next batch, but memory_budget is 1 GiB.",
        "not even a batch of 1 fits in 9 KiB, which is 90% of what is available",
    ],
    "too_many_open_files": [
        f"{OWN}prefetching 9 batches, not 800. Each holds descriptors. For more, raise `ulimit -n`."
    ],
    "fork_failed": [
        f"{OWN}loading in the main process for this epoch, since a worker cannot start: it was refused.",
        "RuntimeError: cannot start a DataLoader worker: it was refused.",
    ],
    "worker_killed": [f"{OWN}DataLoader worker (pid 8) is killed by signal: Killed (SIGKILL){REDONE}"],
    "worker_exited": [f"{OWN}DataLoader worker (pid 8) exited with code 0xc0000005{REDONE}", REDONE],
    "pinned_memory": [
        f"{OWN}not pinning: the driver refused (CUDA error: {why})." for why in ("invalid argument", "out of memory")
    ],
    "worker_timeout": [f"{OWN}DataLoader worker (pid 8) has spent 60.2 s on one batch, here:"],
}
CASES = [
    pytest.param(kind, *(case if isinstance(case, tuple) else (case, None)), id=f"{group}{kind}-{number}")
    for group, wordings in {"": WORDINGS, "old-": OLD_WORDINGS, "own-": OWN_WORDINGS}.items()
    for kind, cases in wordings.items()
    for number, case in enumerate(cases)
]


def answer(text):
    explanation = explain(text)
    return explanation.kind, explanation.bytes_requested


def cut(text, width):
    """As PowerShell wraps: in the middle of a word."""
    return [line[start : start + width] for line in text.split("\n") for start in range(0, len(line), width)]


def deformed(text):
    lines = text.split("\n")
    yield text
    yield "\r\n".join(f"\x1b[1;31m{line.replace(':', chr(27) + '[0m:', 1)}" for line in lines)
    yield "\n".join(f"[rank12]: {line}" for line in lines)
    yield "\n".join(f"2031-02-03T04:05:06.789Z stderr F [default1]:{line}" for line in lines)
    yield f"step 1 loss 0.5\n 40%|####  | 4/10\r{text}\nwandb: run finished"
    if "\nKilled" not in text:  # That word counts only alone on its line.
        yield "\n".join(f"│ {part:50} │" for line in lines for part in textwrap.wrap(line, 50))
        yield json.dumps({"level": "error", "message": text}, ensure_ascii=False)
    for width in random.Random(text).sample(range(40, 121), 12):
        yield "\r\n".join(cut(text, width))
        yield "\n".join(f" 3: {part}" for part in cut(text, width))


def test_every_kind_has_wordings():
    assert set(WORDINGS) == set(typing.get_args(advice.Kind))


@pytest.mark.parametrize(("kind", "text", "size_bytes"), CASES)
def test_a_wording_is_known_however_the_log_deformed_it(kind, text, size_bytes):
    for form in deformed(text):
        assert answer(form) == (kind, size_bytes), form


@pytest.mark.parametrize(("kind", "text", "size_bytes"), CASES)
def test_an_attached_explanation_changes_nothing(kind, text, size_bytes):
    assert answer(f"{text}\nmemsafe:\n{explain(text)}") == (kind, size_bytes)


def test_no_advice_reads_as_an_error():
    entries = [entry for entry in vars(advice).values() if isinstance(entry, advice.Advice)]
    assert len(entries) > len(WORDINGS)
    for entry in entries:
        assert explain("\n".join([f"kind   {entry.kind}", entry.cause, *entry.fixes])).evidence is None


@pytest.mark.parametrize("root", ["windows_commit", "shared_memory", "too_many_open_files", "missing_main_guard"])
@pytest.mark.parametrize(
    "aftermath",
    [
        EXITED,
        "RuntimeError: Pin memory thread exited unexpectedly",
        "BrokenPipeError: [Errno 32] Broken pipe",
        "failed (exitcode: -9) local_rank: 1",
    ],
)
def test_the_root_cause_wins_wherever_its_aftermath_was_printed(root, aftermath):
    text = WORDINGS[root][0]
    assert explain(f"{text}\n{aftermath}").kind == explain(f"{aftermath}\n{text}").kind == root


@pytest.mark.parametrize(
    ("lines", "kind"),
    [
        ([f"{WORKER} (pid 8) is killed by signal: Killed.", EXITED], "worker_killed"),
        (["RuntimeError: CUDA error: out of memory", "OSError: [Errno 24] Too many open files"], "cuda_oom"),
        ([NUMPY.format("1.00 MiB"), "OSError: [WinError 1455] The paging file is too small"], "windows_commit"),
        (["KeyError: " + CAUGHT.format("KeyError"), EXITED], "not_memory"),
        (["ValueError: bad label", f"{WORKER} (pid 8) is killed by signal: Terminated."], "not_memory"),
        (["*** JOB 5 ON n1 CANCELLED AT 2031-02-03T04:05:06 DUE TO TIME LIMIT ***", "Killed"], "not_memory"),
        (["WARNING: CUDA out of memory, trying a smaller batch", "KeyError: 'label'"], "not_memory"),
        (["KeyError: 'label'", "WARNING: CUDA out of memory, trying a smaller batch"], "cuda_oom"),
        (["a.py:9: MemsafeWarning: DataLoader worker (pid 8) is killed by signal: Killed", EXITED], "worker_exited"),
        (['File "torch/serialization.py"', "AttributeError: Can't get attribute 'A' on <module 'b'>"], "not_memory"),
        (['File "copy.py", line 161, in deepcopy', "TypeError: cannot pickle 'generator' object"], "not_memory"),
        (["NCCL WARN Error while creating shared memory segment", "RuntimeError: NCCL error"], "shared_memory"),
        (["RuntimeError: CUDA memory allocation failed"], "cuda_oom"),
        (["Epoch 3", "已杀死"], "worker_killed"),
        ([OWN_WORDINGS["cpu_allocator"][0], "KeyError: 'label'"], "not_memory"),
        ([OWN_WORDINGS["cpu_allocator"][0], "Killed"], "worker_killed"),
    ],
)
def test_the_failure_that_ended_the_run_is_chosen(lines, kind):
    assert explain("\n".join(lines)).kind == kind


@pytest.mark.parametrize(
    "line",
    [
        '    if "CUDA out of memory" in str(error):',
        "    except torch.cuda.OutOfMemoryError:",
        "    except MemoryError:",
        '   1459         raise RuntimeError("Pin memory thread exited unexpectedly")',
        '│   1327 │   │   │   "Too many open files. Communication with the"   │',
        '   1450     f"DataLoader timed out after {self._timeout} seconds"',
        "    # avoids WinError 1455",
        "Tip: if you see CUDA out of memory, lower --batch",
    ],
)
def test_source_code_and_help_texts_are_not_errors(line):
    assert explain(f"{line}\nIndexError: list index out of range").kind == explain(line).kind == "not_memory"


def test_a_workers_own_error_is_quoted_as_the_reason_for_its_exit():
    log = f"ModuleNotFoundError: No module named 'rows'\nConnectionResetError: [Errno 104]\n{EXITED}"
    assert explain(log).cause.endswith("ModuleNotFoundError: No module named 'rows'")


def gpu_error(asked, free, used, unused):
    return [
        f"CUDA out of memory. Tried to allocate {asked} GiB. GPU 0 has a total capacity of 16.00 GiB of which {free} "
        f"GiB is free. Of the allocated memory {used} GiB is allocated by PyTorch, and {unused} GiB is reserved by "
        "PyTorch but unallocated.",
        f"CUDA out of memory. Tried to allocate {asked} GiB (GPU 0; 16.00 GiB total capacity; {used} GiB already "
        f"allocated; {free} GiB free; {used + unused} GiB reserved in total by PyTorch)",
    ]


@pytest.mark.parametrize(
    ("sizes_gib", "fact", "first_fix"),
    [
        ((1, 0.5, 15, 0.25), "Tensors hold 15 GiB of its 16 GiB", "batch_size"),
        ((1, 0.5, 11, 4), "fragmented: torch holds 4 GiB", "expandable_segments"),
        ((1, 0.5, 2, 0.5), "13 GiB of its 16 GiB is held outside", "nvidia-smi"),
        ((90, 14, 1, 0.5), "larger than the whole GPU", "shapes"),
    ],
)
def test_the_figures_of_a_gpu_error_order_the_fixes(sizes_gib, fact, first_fix):
    for text in gpu_error(*sizes_gib):
        explanation = explain("\n".join(cut(text, 47)))
        assert fact in explanation.cause
        assert first_fix in explanation.fixes[0]
        assert len(set(explanation.fixes)) == len(explanation.fixes)
        assert explain(explanation.cause + " ".join(explanation.fixes)).evidence is None


def test_words_that_leave_the_cause_open_get_each_cause_in_order_with_its_check():
    result = explain(EXITED)
    assert "out of memory" in result.causes[0].what and "dmesg" in result.causes[0].check
    places = [str(result).index(f"likely {number}") for number in range(1, len(result.causes) + 1)]
    assert len(places) > 2 and places == sorted(places)
    assert "RemoveIPC" in explain(WORDINGS["shm_removed"][0]).causes[0].check


@pytest.mark.parametrize("text", [GUARD, "Out of memory: Killed process 7", f"ImportError: no rows\n{EXITED}"])
def test_words_that_settle_the_cause_get_no_others(text):
    assert explain(text).causes == ()


def test_no_cause_reads_as_an_error():
    for entry in vars(advice).values():
        for cause in entry.causes if isinstance(entry, advice.Advice) else ():
            assert explain(f"{cause.what} {cause.check}").evidence is None
