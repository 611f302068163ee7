"""`memsafe run`, with real processes and real signals."""

import contextlib
import itertools
import json
import os
import signal
import subprocess
import sys
import textwrap
from types import SimpleNamespace

import psutil
import pytest

from memsafe._system import supervision
from tests.scripts import PYTHONPATH, ROOT, eventually, is_running

RUN = [sys.executable, "-m", "memsafe", "run"]
needs_posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))


@pytest.fixture
def quick_torch(in_a_folder_of_its_own, monkeypatch):
    """Only where torch is imported: most environments have no `sitecustomize`, so most tests should have none."""
    monkeypatch.setenv("PYTHONPATH", PYTHONPATH)


def write(source, name="train.py"):
    os.makedirs(os.path.dirname(name) or ".", exist_ok=True)
    with open(name, "w") as file:
        file.write(textwrap.dedent(source))


def finish(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=200, **options)
    return done.returncode, done.stdout, done.stderr


@contextlib.contextmanager
def started(source):
    write(source)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([*RUN, "train.py"], text=True, start_new_session=True, **pipes) as process:
        try:
            yield process, int(process.stdout.readline())
        finally:
            process.kill()


@pytest.mark.parametrize("program", [["train.py"], ["-m", "train"], ["-m", "package"], ["package"]])
@pytest.mark.parametrize("ending", ["sys.exit(7)", "raise KeyError('row')"])
def test_a_program_cannot_tell_it_from_python(program, ending):
    source = f"""
        import os, sys
        print(sys.argv, __name__, __file__, __spec__ and __spec__.name, sys.path, input(), sys.flags.optimize)
        print(sys.orig_argv[1:])
        print([name for name in ("torch", "numpy", "memsafe") if name in sys.modules], sys.stdout.write_through)
        {ending}
    """
    write(source)
    write(source, "package/__main__.py")
    arguments = [*program, "--exact", "-h", "--", "-m", "a b", "", "--v"]
    expected = finish(sys.executable, "-O", "-u", *arguments, input="typed\n")
    assert finish(sys.executable, "-O", "-um", "memsafe", "run", *arguments, input="typed\n") == expected
    assert "typed" in expected[1]


def test_u_is_passed_on_to_python(monkeypatch):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    write("import sys; print(sys.stdout.write_through, sys.argv)")
    assert finish(*RUN, "-u", "train.py", "-u") == (0, "True ['train.py', '-u']\n", "")


def test_the_environments_own_sitecustomize_still_runs(monkeypatch):
    write("WHOSE = 'theirs'", "site/sitecustomize.py")
    write("import sitecustomize; print(sitecustomize.WHOSE)")
    monkeypatch.setenv("PYTHONPATH", f"{ROOT}{os.pathsep}{os.path.abspath('site')}")
    assert finish(*RUN, "train.py") == (0, "theirs\n", "")


@pytest.mark.slow
def test_loaders_are_safe_in_spawned_workers_and_ranks_and_keep_to_the_options(quick_torch):
    write("""
        import json, multiprocessing, os
        os.environ["OMP_NUM_THREADS"] = "1"
        for name in [name for name in os.environ if "MEMSAFE" in name and __name__ == "__main__"]:
            del os.environ[name]
        from memsafe import SharedList
        from memsafe import MemoryLimitError  # So that memsafe is what first imports torch.
        import torch
        from torch.utils.data import DataLoader
        from tests.integrations.loaders import Witnessed, epochs

        def rank(loader):
            print(json.dumps([*epochs(loader, 1)[1]]), flush=True)

        if __name__ == "__main__":
            print(torch.get_num_threads(), flush=True)
            rank(DataLoader(Witnessed(), 4, num_workers=1, multiprocessing_context="spawn"))
            child = multiprocessing.get_context("spawn").Process(target=rank, args=(DataLoader(Witnessed()),))
            child.start()
            child.join()
            from memsafe._integrations import installing
            print(json.dumps(installing._options[:2]))
    """)
    exit_code, output, errors = finish(*RUN, "--memory-budget", "2GiB", "--exact", "train.py")
    assert exit_code == 0 and [line.split(": ")[:2] for line in errors.splitlines()] == [
        ["memsafe, SpawnProcess-2", "Witnessed (12 samples, batches of 1)"],
        ["memsafe", "Witnessed (12 samples, batches of 4)"],
    ]
    assert list(map(json.loads, output.splitlines())) == [1, [True], [True], ["2GiB", True]]


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
@pytest.mark.slow
def test_each_process_but_a_worker_sums_up_its_loaders_however_it_ends(quick_torch):
    write("""
        import sys, torch
        from torch.utils.data import DataLoader

        class Nested(torch.utils.data.Dataset):
            def __len__(self):
                return 4

            def __getitem__(self, index):
                return sum(DataLoader(range(3)))

        def rank(number):
            list(DataLoader([number] * 5))

        if __name__ == "__main__":
            for epoch in range(200):
                list(DataLoader(range(6), 2))
            list(DataLoader(Nested(), num_workers=2, multiprocessing_context="fork"))
            torch.multiprocessing.start_processes(rank, nprocs=2, start_method="fork")
            print([name for name in sys.modules if name.startswith("memsafe._tools.profile")])
            raise KeyError("row")
    """)
    exit_code, output, errors = finish(*RUN, "train.py")
    assert (exit_code, output) == (1, "[]\n") and "KeyError: 'row'" in errors
    *ranks, rebuilt, nested = [line for line in errors.splitlines() if line.startswith("memsafe")]
    assert len({line.partition(":")[0] for line in ranks}) == len(ranks) == 2
    assert all("list (5 samples, batches of 1): 5 batches, waited" in line for line in ranks)
    assert rebuilt.startswith("memsafe: range (6 samples, batches of 2): 600 batches from 200 loaders, waited")
    assert nested.startswith("memsafe: Nested") and "iB, 0 workers replaced, 0 bad samples" in nested


@pytest.mark.slow
def test_profile_names_the_slow_line_of_a_loader_that_has_gone_and_the_flags_reach_it(quick_torch):
    write("""
        import os, time, torch

        class Slow(torch.utils.data.Dataset):
            def __len__(self):
                return 24

            def __getitem__(self, index):
                time.sleep(0.01)
                return 1 / (index - 3)

        class Files(Slow):
            def __getitem__(self, index):
                return os.path.getsize("data")

        def main():
            open("data", "w").close()
            for dataset in (Slow(), Files()):
                loader = torch.utils.data.DataLoader(dataset, 4)
                print(len(list(loader)), loader.num_workers, loader.plan.num_workers > 0)
            os.remove("data")

        if __name__ == "__main__":
            main()
    """)
    flags = ["--num-workers=auto", "--fetch-concurrency=2", "--on-error=replace", "--max-bad-samples=1"]
    exit_code, output, errors = finish(*RUN, "--profile", *flags, "train.py")
    assert (exit_code, output) == (0, "6 0 True\n" * 2) and "left out" not in errors
    assert "memsafe: profile of Slow (24 samples, batches of 4)" in errors and "unknown" not in errors
    assert "train.py:9  time.sleep(0.01)" in errors and "it could not be measured: FileNotFoundError" in errors


@pytest.mark.slow
def test_a_profile_that_is_spawned_does_not_run_an_unguarded_script_again(quick_torch):
    write("""
        import multiprocessing, torch
        multiprocessing.set_start_method("spawn", force=True)
        print(len(list(torch.utils.data.DataLoader(range(8), 4))), flush=True)
    """)
    exit_code, output, errors = finish(*RUN, "--profile", "-m", "train")
    assert (exit_code, output) == (0, "2\n") and "  a sample  " in errors


@pytest.mark.parametrize("program", [["jobs/train.py"], ["-m", "jobs.train"]])
def test_a_missing_guard_is_a_warning_and_the_script_runs(program):
    source = """\
        print("ran")
        import os
        if os.path.exists("data"):
            from torch.utils.data import DataLoader
            for batch in DataLoader(range(4), num_workers=2):
                pass
    """
    write(source, "jobs/train.py")
    exit_code, output, errors = finish(*RUN, *program)
    assert (exit_code, output) == (0, "ran\n") and "train.py:5:" in errors and "__main__" in errors


def test_a_memory_error_is_explained_under_its_traceback_whatever_hook_prints_it():
    write("""
        import sys
        sys.excepthook = lambda *_: print("their hook", file=sys.stderr)
        bytearray(1 << 60)
    """)
    exit_code, _, errors = finish(*RUN, "train.py")
    assert exit_code == 1 and errors.startswith("their hook\n\nmemsafe:") and "fix 1" in errors


@needs_posix
def test_a_kill_is_explained_and_passed_on():
    write("import os; os.kill(os.getpid(), 9)")
    exit_code, _, errors = finish(*RUN, "train.py")
    assert exit_code == -signal.SIGKILL and "worker_killed" in errors and "fix 1" in errors


@pytest.mark.skipif(sys.platform != "linux", reason="needs a device that is always full")
@pytest.mark.parametrize("redirection", ["2>/dev/full", "2>&-"])
def test_a_kill_is_passed_on_even_if_it_cannot_be_explained(redirection):
    write("import os; os.kill(os.getpid(), 9)")
    assert finish("sh", "-c", f'exec "$@" {redirection}', "sh", *RUN, "train.py") == (-signal.SIGKILL, "", "")


def to_group(pid, number):
    os.killpg(pid, number)


def to_all_that_name_the_script(pid, number):
    """As `pkill -f train.py` does, but with the parent last, so that a stall here cannot outlast its patience."""
    family = [*psutil.Process(pid).children(), psutil.Process(pid)]
    for process in [process for process in family if "train.py" in process.cmdline()]:
        process.send_signal(number)


@needs_posix
@pytest.mark.parametrize(
    ("name", "send"),
    [
        *itertools.product(["SIGINT", "SIGTERM", "SIGUSR1"], [os.kill, to_group]),
        ("SIGTERM", to_all_that_name_the_script),
    ],
)
def test_a_signal_reaches_the_script_once(name, send):
    source = f"""
        import os, signal, time
        seen = []
        for number in (signal.{name}, signal.SIGUSR2):
            signal.signal(number, lambda number, _: (seen.append(number), os.write(1, b"%d\\n" % number)))
        print(os.getpid(), flush=True)
        while signal.SIGUSR2 not in seen:
            time.sleep(0.01)
        time.sleep(0.2)
    """
    number = signal.Signals[name]
    with started(source) as (process, _):
        send(process.pid, number)
        assert process.stdout.readline() == f"{number:d}\n"
        process.send_signal(signal.SIGUSR2)
        assert process.communicate(timeout=60) == (f"{signal.SIGUSR2:d}\n", "") and process.returncode == 0


@needs_posix
def test_a_signal_that_reaches_the_witness_a_moment_late_still_counts(monkeypatch):
    with supervision._witness(["python"]) as witness:
        supervision._tell(witness, os.getpid(), signal.SIGUSR1)
        assert not supervision._had_it_too(witness, signal.SIGUSR1)
        monkeypatch.setattr(supervision, "time", SimpleNamespace(sleep=lambda _: witness.send_signal(signal.SIGUSR1)))
        assert supervision._had_it_too(witness, signal.SIGUSR1)


@needs_posix
def test_the_script_does_not_outlive_a_parent_that_is_killed_as_it_starts():
    write("""
        import os, subprocess
        from memsafe._system.supervision import supervise

        class Doomed(subprocess.Popen):
            def __init__(self, command, **options):
                super().__init__(command, **options)
                if command[0] == "sh":
                    print(self.pid, flush=True)
                    os.kill(os.getpid(), 9)

        subprocess.Popen = Doomed
        supervise(["sh", "-c", "exec sleep 60 >&- 2>&-"], os.environ)
    """)
    script_pid = int(finish(sys.executable, "train.py")[1])
    assert eventually(lambda: not is_running(script_pid))


@pytest.mark.parametrize("how", ["terminate", "kill"])
def test_nothing_outlives_it(how):
    with started("import os, time; print(os.getpid(), flush=True); time.sleep(200)") as (process, script_pid):
        pids = [child.pid for child in psutil.Process(process.pid).children(recursive=True)]
        getattr(process, how)()
        exit_code = process.wait(60)
        assert script_pid in pids and eventually(lambda: not any(map(is_running, pids)))
    assert os.name != "posix" or exit_code == -(signal.SIGTERM if how == "terminate" else signal.SIGKILL)


@pytest.mark.parametrize(
    ("command", "said"),
    [
        (RUN, "nothing to run"),
        ([*RUN, "absent.py"], "no script 'absent.py'"),
        ([*RUN, "python", "train.py"], "Leave out `python`"),
        ([*RUN, "--memory-budget", "lots", "train.py"], "--memory-budget must be"),
        ([*RUN, "--on-error", "skip", "train.py"], "never skipped"),
        ([*RUN, "--sample-timeout", "nan", "train.py"], "--sample-timeout must be"),
        ([*RUN, "--max-bad-samples", "0.5", "train.py"], "--max-bad-samples must be"),
        ([*RUN, "--fetch-concurrency", "0", "train.py"], "--fetch-concurrency must be"),
        ([*RUN, "--num-workers", "4", "train.py"], '--num-workers can only be "auto"'),
        ([*RUN, "--exact", "--on-error", "replace", "train.py"], "only one of them"),
    ],
)
def test_bad_usage_is_refused_and_runs_nothing(command, said):
    write("print('ran')")
    exit_code, output, errors = finish(*command)
    assert (exit_code, output) == (2, "") and said in errors
