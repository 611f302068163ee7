import dataclasses
import io
import random
import sys
import tracemalloc

import pytest

from memsafe import MemoryLimitError, explain
from memsafe._base.text import GIB, MIB
from memsafe._system import Gpu, Limit, Snapshot
from memsafe._tools.explainer import explain_log, explanation, logs, scan

ERROR = "RuntimeError: DefaultCPUAllocator: not enough memory: you tried to allocate 123456789 bytes."
STEP = "epoch 3 step 1455 loss 0.137 memory 812 MiB\n"


def raised(error, *, cause=None, context=None):
    error.__context__ = context
    if cause:
        error.__cause__ = cause
    return error


def test_the_chain_is_followed_to_its_root():
    root = RuntimeError(ERROR)
    for error in (raised(KeyError("a"), cause=raised(OSError(), context=root)), raised(EOFError(), context=root)):
        assert (explain(error).kind, explain(error).bytes_requested) == ("cpu_allocator", 123456789)


def test_a_context_that_was_disowned_is_not_followed():
    with pytest.raises(KeyError) as caught:
        try:
            raise MemoryError
        except MemoryError:
            raise KeyError("a") from None
    assert explain(caught.value).kind == "not_memory"


@pytest.mark.skipif(sys.version_info < (3, 11), reason="exception groups came with Python 3.11")
def test_the_members_of_a_group_are_read():
    group = ExceptionGroup("ranks", [ValueError(), ExceptionGroup("inner", [RuntimeError(ERROR)])])  # noqa: F821
    assert explain(group).bytes_requested == 123456789


def test_a_memory_error_is_known_by_its_class():
    class PoolExhausted(MemoryError):
        pass

    assert explain(PoolExhausted("no block")).kind == explain(MemoryError()).kind == "cpu_allocator"
    assert "memsafe stopped" in explain(MemoryLimitError("memory_budget is 1 MiB")).cause


def test_no_exception_is_too_odd():
    class Mute(Exception):
        def __str__(self):
            raise TypeError

        def __bool__(self):
            return False

    circle = ValueError()
    circle.__cause__ = raised(ValueError(), context=circle)
    long_chain = MemoryError()
    for _ in range(3 * sys.getrecursionlimit()):
        long_chain = raised(ValueError(), context=long_chain)
    for error in (Mute(), circle, KeyboardInterrupt(), SystemExit(3), ValueError("\ud800"), SyntaxError()):
        assert explain(error).kind == "not_memory"
    assert explain(long_chain).kind == explain(raised(Mute(), cause=MemoryError())).kind == "cpu_allocator"


@pytest.mark.parametrize("wrong", [None, b"Killed", MemoryError, 137])
def test_anything_else_is_refused(wrong):
    with pytest.raises(TypeError, match="an exception or a text"):
        explain(wrong)


@pytest.fixture
def short_of_commit(monkeypatch):
    limits = (Limit("ram", 16 * GIB, 8 * GIB), Limit("commit", 18 * GIB, 100 * MIB))
    gpus = (Gpu(0, "A", None, 8 * GIB, GIB, 0),)
    machine = Snapshot(limits=limits, shm_total_bytes=64 * MIB, shm_free_bytes=MIB, open_files_limit=256, gpus=gpus)
    monkeypatch.setattr(explanation, "snapshot", lambda: machine)


def test_an_exception_gets_this_machines_figures_and_a_text_does_not(short_of_commit):
    live, pasted = explain(RuntimeError(ERROR)), explain(ERROR)
    assert "commit limit has 100 MiB free of 18 GiB, while 8 GiB of RAM is free" in live.cause
    assert live.fixes[0].startswith("For more room")
    assert (live.machine.binding.name, live.line) == ("commit", None)
    assert (pasted.machine, pasted.line) == (None, 1)
    assert "18 GiB" not in str(pasted)


@pytest.mark.parametrize(
    ("message", "figure"),
    [
        ("is killed by signal: Bus error", "/dev/shm has 1 MiB free of 64 MiB"),
        ("Too many open files", "may open 256 files"),
        ("CUDA error: out of memory", "GPU 0 has 1 GiB free of 8 GiB"),
        (ERROR.replace("123456789", str(99 * GIB)), "more than this machine's 16 GiB"),
    ],
)
def test_the_figures_shown_suit_the_kind(short_of_commit, message, figure):
    assert figure in str(explain(RuntimeError(message)))


def test_the_result_is_frozen_and_prints_as_a_table_of_plain_text():
    result = explain(f"{STEP}\x07<b> {ERROR}")
    with pytest.raises(dataclasses.FrozenInstanceError):
        result.kind = "other"
    assert str(result).splitlines()[:3] == ["kind       cpu_allocator", f"line 2     <b> {ERROR}", "requested  118 MiB"]
    assert str(result).endswith(result.fixes[-1])
    assert "&lt;b&gt;" in result._repr_html_()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_a_file_is_read_in_any_unicode_encoding(encoding):
    log = f"{STEP}ImportError: DLL load failed: 页面文件太小\r\n"
    assert explain_log(io.BytesIO(log.encode(encoding))) == explain(log)
    assert explain(log).kind == "windows_commit"


@pytest.mark.parametrize(
    "data",
    [
        f"größe\n{ERROR}".encode("cp1252"),
        STEP.encode() + ERROR.encode("utf-16"),
        bytes(4096) + ERROR.encode(),
        ERROR.encode("utf-16")[:-1],
        random.Random(0).randbytes(5000) + b"\n" + ERROR.encode(),
    ],
    ids=["code page", "appended by PowerShell", "rotated", "cut short", "binary"],
)
def test_a_damaged_file_is_read_as_far_as_it_goes(data):
    assert explain_log(io.BytesIO(data)).bytes_requested == 123456789


@pytest.mark.parametrize("separator", ["\n", " "])
def test_the_answer_does_not_depend_on_where_the_stream_is_cut(monkeypatch, separator):
    monkeypatch.setattr(logs, "PIECE_LENGTH", 1000)
    monkeypatch.setattr(scan, "CONTEXT_LENGTH", 500)
    step = STEP.replace("\n", separator)
    coloured = ERROR.replace("tried", "\x1b[1;31mtried\x1b[0m")
    for steps in range(120):
        result = explain(step * steps + coloured + separator + step * 60)
        assert (result.bytes_requested, result.line) == (123456789, 1 + steps * (separator == "\n"))


@pytest.mark.parametrize("separator", ["\n", " "])
def test_a_large_log_is_never_held_whole(monkeypatch, tmp_path, separator):
    monkeypatch.setattr(logs, "PIECE_LENGTH", 1 << 15)
    explain(ERROR)  # Compiles the patterns.
    half = STEP.replace("\n", separator) * 20_000
    path = tmp_path / "train.log"
    path.write_text(half + ERROR + separator + half)
    tracemalloc.start()
    try:
        with path.open("rb") as file:
            result = explain_log(file)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert result.bytes_requested == 123456789
    assert peak_bytes < path.stat().st_size / 2
