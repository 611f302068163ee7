"""`SharedList.on_node` among real processes. Those that need no torch start in a moment."""

import contextlib
import functools
import json
import multiprocessing
import os
import pickle
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

from memsafe import SharedList
from memsafe._base.plain_inputs import plain_inputs
from tests.launching import launch, needs, needs_torchrun, two_ranks
from tests.scripts import ROOT, eventually, run_script
from tests.warm import TORCH

shares = pytest.mark.skipif(sys.platform not in ("linux", "win32"), reason="elsewhere each rank has a copy")
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs fork and /proc")

# Each line of input is Python to run, and is answered with its value or its error.
RANK = """
import collections, json, os, sys, time, traceback
from pathlib import Path
from memsafe import SharedList

kept = collections.deque()

def items():
    return [os.getpid(), bytes(100_000)]

def held_back(then=items):
    Path(f"building-{os.getpid()}").touch()
    while not Path("go").exists():
        time.sleep(0.01)
    return then()

def builder(build=items):
    global shared
    shared = SharedList.on_node("rows", build)
    return shared[0]

def fail():
    raise FileNotFoundError(2, "no annotations", str(os.getpid()))

class Odd(Exception):
    def __init__(self, *, row):
        super().__init__(f"row {row} is odd")

def fail_oddly():
    raise Odd(row=os.getpid())

def fork():
    if not (pid := os.fork()):
        time.sleep(60)
        os._exit(0)
    return pid

print(os.getpid(), flush=True)
for line in sys.stdin:
    try:
        result = eval(line)
    except Exception as error:
        result = "".join(traceback.format_exception(error))
    print(json.dumps(result), flush=True)
"""
BY_HAND = {"LOCAL_RANK": "1", "WORLD_SIZE": "4", "MASTER_PORT": "1"}
TORCHRUN = {**BY_HAND, "TORCHELASTIC_RUN_ID": "none", "TORCHELASTIC_RESTART_COUNT": "0"}
SLURM = {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0", "SLURM_STEP_TASKS_PER_NODE": "4"}


class Rank:
    def __init__(self, process, folder):
        self.process, self.folder, self.pid = process, folder, int(process.stdout.readline())

    def tell(self, code):
        print(code, file=self.process.stdin, flush=True)
        return self

    def answer(self):
        return json.loads(self.process.stdout.readline())

    def ask(self, code="builder()"):
        return self.tell(code).answer()

    def start_building(self, code="builder(held_back)"):
        self.tell(code)
        assert eventually((self.folder / f"building-{self.pid}").exists)
        return self

    def start_waiting(self):
        self.ask("0")
        self.tell("Path(f'asking-{os.getpid()}').touch() or builder()")
        assert eventually((self.folder / f"asking-{self.pid}").exists)
        if sys.platform == "linux":
            assert eventually(lambda: psutil.Process(self.pid).net_connections("unix"))
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(0.1 if sys.platform == "linux" else 2)
        return self

    def kill(self):
        psutil.Process(self.pid).kill()
        self.process.wait()


@pytest.fixture
def start(tmp_path):
    with contextlib.ExitStack() as stack:

        def start(variables=TORCHRUN, *, before=()):
            environment = {**os.environ, "PYTHONPATH": str(ROOT), **variables}
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            process = subprocess.Popen([*before, sys.executable, "-c", RANK], cwd=tmp_path, env=environment, **pipes)
            stack.enter_context(process)
            stack.callback(process.kill)
            return Rank(process, tmp_path)

        yield start


@shares
@pytest.mark.parametrize(
    ("variables", "of_another_job"),
    [
        (TORCHRUN, {"MASTER_PORT": "2"}),
        (TORCHRUN, {"TORCHELASTIC_RESTART_COUNT": "1"}),
        (BY_HAND, {"MASTER_PORT": "2"}),
        ({"RANK": "1", "WORLD_SIZE": "4", "MASTER_PORT": "1"}, {"MASTER_PORT": "2"}),
        (SLURM, {"SLURM_JOB_ID": "8"}),
        (SLURM, {"SLURM_STEP_ID": "1"}),
        ({"OMPI_COMM_WORLD_LOCAL_RANK": "1"}, SLURM),
    ],
)
def test_ranks_of_one_job_share_and_another_job_does_not(start, variables, of_another_job):
    first, second, other = start(variables), start(variables), start({**variables, **of_another_job})
    assert [first.ask(), other.ask(), second.ask()] == [first.pid, other.pid, first.pid]


@pytest.mark.parametrize(
    "variables",
    [{}, {"LOCAL_RANK": "0"}, {**SLURM, "SLURM_STEP_TASKS_PER_NODE": "1"}, {**SLURM, "SLURM_PTY_PORT": "1"}],
    ids=str,
)
def test_programs_that_one_shell_started_are_not_one_job(start, variables):
    first, second = start(variables), start(variables)
    assert [first.ask(), second.ask()] == [first.pid, second.pid]


@on_linux
def test_a_shell_script_may_stand_between_launcher_and_rank_but_two_launchers_are_two_jobs(start):
    first, wrapped = start(), start(before=["sh", "-c", '"$@"; true', "sh"])
    settings = [f"{name}={value}" for name, value in TORCHRUN.items()]
    other = start({}, before=["sh", "-c", '"$@"; true', "sh", "env", *settings])
    assert [first.ask(), wrapped.ask(), other.ask()] == [first.pid, first.pid, other.pid]


@shares
def test_it_outlasts_its_builder_and_ends_with_its_last_user(start):
    first, waiting, late, last = start().start_building(), start().start_waiting(), start(), start()
    (first.folder / "go").touch()
    assert first.answer() == waiting.answer() == first.pid
    first.kill()
    assert late.ask() == first.pid
    waiting.kill()
    late.ask("globals().pop('shared') and None")
    assert last.ask() == last.pid


@shares
def test_a_killed_builder_passes_the_job_on(start):
    first, second, third = start().start_building(), start().start_waiting(), start().start_waiting()
    first.kill()
    assert second.answer() == third.answer() in (second.pid, third.pid)


@on_linux
def test_a_forked_child_holds_neither_the_lock_nor_the_offer(start):
    first = start().start_building("builder(lambda: Path('child').write_text(str(fork())) and held_back())")
    children = [psutil.Process(int((first.folder / "child").read_text()))]
    try:
        second = start().start_waiting()
        first.kill()
        assert second.answer() == second.pid
        children.append(psutil.Process(second.ask("fork()")))
        assert eventually(lambda: not any(child.net_connections("unix") for child in children))
    finally:
        for child in children:
            child.kill()


@on_linux
def test_nothing_is_left_after_sigkill(start):
    def sockets():
        return {line.split()[-1] for line in Path("/proc/net/unix").read_text().splitlines()}

    first, second = start(), start()
    assert first.ask() == second.ask()
    names = {each.laddr for rank in (first, second) for each in psutil.Process(rank.pid).net_connections("unix")}
    files = [line for line in Path(f"/proc/{first.pid}/maps").read_text().splitlines() if "memsafe-" in line]
    assert names and names <= sockets() and len(files) == 1 and "/memfd:" in files[0]
    first.kill()
    second.kill()
    assert not names & sockets()


@shares
@pytest.mark.parametrize(
    ("build", "error"),
    [("fail", "FileNotFoundError: [Errno 2] no annotations: '{}'"), ("fail_oddly", "Odd: row {} is odd")],
)
def test_a_builder_that_raises_fails_every_rank_though_it_exits_at_once(start, build, error):
    code = f"exec('try: builder(lambda: held_back({build}))\\nfinally: os._exit(1)')"
    first, waiting, late = start().start_building(code), start().start_waiting(), start()
    (first.folder / "go").touch()
    first.process.wait()
    for answer in (waiting.answer(), late.ask()):
        assert error.format(first.pid) in answer and f"process {first.pid} was building 'rows'" in answer
        assert f"in {build}" in answer
    assert late.ask() == waiting.ask() == late.pid, "a second try builds again, and once"


@shares
def test_a_rank_0_that_starts_the_others_may_ask_before_or_after(tmp_path):
    source = """
        import os, subprocess, sys
        from memsafe import SharedList

        before = SharedList.on_node("before", lambda: [os.getpid()])
        if "LOCAL_RANK" not in os.environ:
            os.environ.update(LOCAL_RANK="0", WORLD_SIZE="2", MASTER_PORT="1")
            after = SharedList.on_node("after", lambda: [os.getpid()])
            subprocess.run([sys.executable, __file__], env={**os.environ, "LOCAL_RANK": "1"}, check=True)
        print(before[0], SharedList.on_node("after", lambda: [os.getpid()])[0])
    """
    builders = run_script(tmp_path, source)[0].split()
    assert len(builders) == 4 and len(set(builders)) == 1


@shares
def test_processes_that_multiprocessing_started_share(tmp_path, start_method):
    source = """
        import multiprocessing, os, sys
        from memsafe import SharedList

        AT_IMPORT = SharedList.on_node("at import", lambda: [os.getpid()])

        def rank(barrier, results):
            os.environ.update(LOCAL_RANK=str(os.getpid()), WORLD_SIZE="2", MASTER_PORT="1")
            shared = SharedList.on_node("in rank", lambda: [os.getpid()])
            barrier.wait()
            results.put((AT_IMPORT[0], shared[0]))

        if __name__ == "__main__":
            context = multiprocessing.get_context(sys.argv[1])
            barrier, results = context.Barrier(2), context.Queue()
            ranks = [context.Process(target=rank, args=(barrier, results)) for _ in range(2)]
            for each in ranks:
                each.start()
            first, second = results.get(timeout=100), results.get(timeout=100)
            print(first == second, first[0] == os.getpid(), first[1] in [each.pid for each in ranks])
    """
    assert run_script(tmp_path, source, start_method)[0] == "True True True\n"


@on_linux
@pytest.mark.skipif(sys.platform != "linux" or os.geteuid() != 0, reason="only root can play another user")
@pytest.mark.parametrize("place", ["lock", "0"])
def test_nothing_is_taken_from_another_users_process(start, place):
    first, second = start(), start()
    first.start_building()
    [lock] = psutil.Process(first.pid).net_connections("unix")
    first.kill()

    def listen(ready):
        os.setuid(65534)
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind("\0" + lock.laddr[1:].removesuffix("lock") + place)
            listener.listen()
            ready.set()
            while True:
                listener.accept()

    context = multiprocessing.get_context("fork")
    stranger = context.Process(target=listen, args=(ready := context.Event(),))
    stranger.start()
    try:
        assert ready.wait(20)
        second.ask("__import__('warnings').simplefilter('error')")
        assert f"process {stranger.pid} of user 65534" in second.ask()
        second.ask("__import__('warnings').simplefilter('ignore')")
        assert second.ask() == second.pid
    finally:
        stranger.kill()
        stranger.join()


@pytest.mark.parametrize("name", ["rows", "a/b\\c\0", "\udc80é" * 1000], ids=["plain", "separators", "long"])
def test_each_call_gets_its_own_rows_though_the_last_list_is_held(name):
    first = SharedList.on_node(name, lambda: iter("abc"))
    second = SharedList.on_node(name, lambda: "xyz")
    assert list(second) == [*"xyz"] and list(first) == list(pickle.loads(pickle.dumps(first))) == [*"abc"]
    assert list(SharedList.on_node(name + "2", list)) == []


# Nothing but the order of the calls tells one build from the next.
NEXT_FOLD = "kept.append(SharedList.on_node('rows', lambda: [len(kept), os.getpid()])) or list(kept[-1])"


@shares
def test_ranks_that_loop_over_folds_share_each_fold_however_far_apart_they_are(start):
    fast, slow = start(), start()
    assert [fast.ask(NEXT_FOLD) for _ in range(2)] == [[0, fast.pid], [1, fast.pid]]
    assert [slow.ask(NEXT_FOLD) for _ in range(3)] == [[0, fast.pid], [1, fast.pid], [2, slow.pid]]
    assert fast.ask(NEXT_FOLD) == [2, slow.pid]


@shares
def test_a_rank_that_tried_again_is_not_a_fold_ahead(start):
    first, second = start(), start()
    assert "no annotations" in first.ask("builder(fail)")
    assert [first.ask(NEXT_FOLD)[0] for _ in range(2)] == [second.ask(NEXT_FOLD)[0] for _ in range(2)] == [0, 1]


@shares
def test_ranks_that_take_different_folds_get_their_own(start):
    first, second = start(), start()
    code = "kept.append(SharedList.on_node('rows', lambda fold={}: [fold, os.getpid()])) or list(kept[-1])"
    assert [first.ask(code.format(0)), second.ask(code.format(1))] == [[0, first.pid], [1, second.pid]]
    assert [first.ask(code.format(1)), second.ask(code.format(0))] == [[1, second.pid], [0, first.pid]]


class Data:
    def __init__(self, fold, rank):
        self.config, self.rank = {"fold": fold, "rank": rank}, rank

    def read(self):
        return [self.config["fold"]]


@pytest.mark.parametrize(
    "make_build",
    [
        lambda fold, rank: lambda: [fold],
        lambda fold, rank: functools.partial(range, np.int64(fold)),
        lambda fold, rank: functools.partial(dict, path=Path(str(fold))),
        lambda fold, rank: eval("lambda: [FOLD for _ in 'ab']", {"FOLD": fold, "RANK": rank}),
        lambda fold, rank: functools.partial(list, [0, fold]),
        lambda fold, rank: functools.partial(list, np.arange(9)[fold::3]),
        lambda fold, rank: functools.partial(list, torch.arange(9) % 3 == fold),
        lambda fold, rank: Data(fold, rank).read,
    ],
)
def test_builds_are_told_apart_by_the_values_that_they_name_and_by_no_others(make_build):
    first, of_another_rank, of_another_fold = (plain_inputs(make_build(*each)) for each in [(0, 0), (0, 1), (1, 0)])
    assert first == of_another_rank != of_another_fold


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ("3, items", "TypeError: name must be a string, not int"),
        ("'', items", "ValueError: name must not be empty"),
        ("'rows', [1]", "TypeError: build must be a function"),
        ("'rows', lambda: None", "TypeError: build must return the items"),
        ("'rows', lambda: [0, fork.__code__]", "item 1 is not"),
        ("'rows', builder", "RuntimeError: the build of 'rows' asks for 'rows'"),
    ],
)
def test_a_bad_call_is_refused(start, arguments, error):
    assert error in start().ask(f"SharedList.on_node({arguments})")


@needs_torchrun
@pytest.mark.parametrize("launcher", ["torchrun", pytest.param("lightning", marks=needs("lightning"))])
def test_ranks_and_their_workers_hold_one_copy(tmp_path, launcher):
    program = ROOT / "benchmarks" / "node_copies.py"
    before = two_ranks() if launcher == "torchrun" else []
    output = launch(tmp_path, *before, program, launcher, "--ranks=2", "--mib=60", imported=TORCH if before else ())
    seen = json.loads(output.splitlines()[-1])
    assert seen["builders"] == 1 and seen["processes"] > 2 and 0.95 < seen["copies"] < 1.2
