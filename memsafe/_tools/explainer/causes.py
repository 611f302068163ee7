"""For words that several things can bring about: each of those, the most likely first, and how to recognise it.

The order is a judgement, not a count. As in `advice.py`, none of these words may be a sign of a failure.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Cause:
    what: str
    check: str
    """What you see if this is the one."""


_IN_DMESG = "`dmesg -T` or the scheduler's record of the job names the process at that time."
_RAN_OUT = Cause("The machine or the container ran out of memory.", _IN_DMESG)
_INHERITED = Cause(
    "The workers inherited a handle, a lock or a thread pool that the parent had opened.",
    'It works with num_workers=0, and also with multiprocessing_context="spawn".',
)
_NO_GUARD = Cause(
    "A spawned worker could not import the script again, or find the dataset's class in it.",
    "It fails before the first batch, on Windows, macOS or Python 3.14. `memsafe check SCRIPT` finds a missing guard.",
)
_BAD_SAMPLE = Cause("One sample crashes a decoder.", "With num_workers=0 it fails too, always at the same index.")
_FULL_SHM = Cause("/dev/shm is full.", "`df -h /dev/shm` shows little room while the job runs.")
_NO_DESCRIPTORS = Cause(
    "The process has no file descriptors left.", "The count of `ls /proc/PID/fd` comes close to `ulimit -n`."
)

HOST_ALLOCATION = (
    Cause("A limit on memory was reached.", "The request is modest, and `memsafe doctor` shows little headroom."),
    Cause("A wrong shape asked for a huge block.", "The request is near the size of RAM, and the same on every run."),
    Cause("Something leaks.", "It fails after many steps, and `memsafe monitor` shows steady growth."),
)
SHARED_MEMORY = (
    _FULL_SHM,
    Cause("A mapped data file was cut short or lost.", "/dev/shm has room, and the dataset maps files that change."),
)
SHM_REMOVED = (
    Cause(
        "systemd removed your shared memory when your last login ended.",
        "It happens soon after a logout, and RemoveIPC in /etc/systemd/logind.conf is `yes`, which is the default.",
    ),
    Cause(
        "The process that owned the memory ended before its batch had been read.",
        "The log shows the end of a worker or a rank just before, or it happens at the end of an epoch.",
    ),
    Cause(
        "A script emptied /dev/shm.",
        "It happens when another job of yours ends on the same node, or at the time of a cron job.",
    ),
)
SHM_MANAGER = (
    Cause(
        "The temporary folder is missing, full or read-only, or its path is too long for a socket.",
        "`mktemp -d` fails or prints a long path, and the job works with TMPDIR=/tmp.",
    ),
    Cause(
        "The helper program cannot be run.",
        "Start torch/bin/torch_shm_manager yourself: it is missing, is not executable, or lacks a library.",
    ),
)
OPEN_FILES = (
    Cause("The loop keeps tensors from its batches.", "`ls -l /proc/PID/fd` lists ever more files in /dev/shm."),
    Cause("The dataset leaves files open.", "That listing, for a worker, is full of your data files."),
    Cause("The limit is too low for the batches in flight.", "It fails at once, and `ulimit -n` is 1,024 or less."),
)
GPU_LIBRARY = (
    Cause("The GPU is full.", "It works with a batch of 1, or `nvidia-smi` shows other processes."),
    Cause("An index or a label is out of range.", "The same step fails on the CPU, with a clearer message."),
    Cause("The build of torch does not suit the driver.", "Even a tiny convolution fails in a new process."),
)
PIN_THREAD_GONE = (
    _NO_DESCRIPTORS,
    Cause("A worker died while its batch was being received.", "A broken connection was printed just before."),
)
PROCESS_LIMIT = (
    Cause("A limit on processes and threads was reached.", "`ps -eL | wc -l` is near the limit in `memsafe doctor`."),
    Cause("There is no address space for a stack.", "There are few threads, and `ulimit -v` is set."),
)
KILLED = (
    _RAN_OUT,
    Cause(
        "A scheduler, a watchdog such as systemd-oomd, or a person ended it.",
        "The kernel's log has nothing, but `journalctl` or the job's record shows a stop or a time limit.",
    ),
)
WORKER_EXITED = (_RAN_OUT, _NO_GUARD, _FULL_SHM, _BAD_SAMPLE)
WORKER_CRASHED = (_INHERITED, _BAD_SAMPLE)
CUT_SHORT = (
    Cause(
        "The dataset is too large to copy to each worker, and the parent failed or was killed while it sent it.",
        "It works with a small part of the dataset, and memory peaks as the workers start.",
    ),
    Cause("Part of the dataset could not be sent.", "`pickle.dumps(dataset)` fails in the parent."),
    Cause("The parent was stopped meanwhile.", "The log shows Ctrl-C, or the failure of another rank."),
)
NOTHING_SENT = (CUT_SHORT[1], CUT_SHORT[0], CUT_SHORT[2])
TIMEOUT = (
    Cause("Samples are slow to read.", "`py-spy dump --pid PID` shows a worker at a different sample each time."),
    _INHERITED,
    Cause("The machine is swapping.", "`vmstat 1` shows steady traffic under `si` and `so`."),
)
SHARED_CONNECTION = (
    Cause("The workers share a connection that the parent opened.", _INHERITED.check),
    Cause("The network or the server is at fault.", "It also happens with num_workers=0."),
)
