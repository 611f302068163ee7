"""`memsafe monitor`: watch a program or the machine, or read a saved log."""

import argparse
import math
import os
import shutil
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from memsafe._cli.output import FINDINGS, FINE, UsageError, add_json_flag, print_json
from memsafe._tools.monitor import log, views
from memsafe._tools.monitor.plot import new_figure
from memsafe._tools.monitor.report import Report
from memsafe._tools.monitor.samples import Sample
from memsafe._tools.monitor.session import Session, Settings, checked_interval, checked_percent
from memsafe._tools.monitor.subjects import OtherProcess

_LIVE_OPTIONS = ("pid", "interval", "count", "duration", "alarm", "log")
_PLOT_SUFFIXES = (".png", ".svg", ".pdf")
_LARGEST_PID = 2**31 - 1
_OPEN_SCREEN, _CLOSE_SCREEN = "\x1b[?1049h", "\x1b[?1049l"
_HOME, _CLEAR_LINE, _CLEAR_BELOW = "\x1b[H", "\x1b[K", "\x1b[J"

_Show = Callable[[Sample, str | None], None]
"""Takes a sample, and the alarm that it set off."""


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--pid", type=int, metavar="N", help="watch this process and its children (default: only the machine)")
    add("--interval", type=float, metavar="SECONDS", help="the pause between samples (default: 1)")
    add("--count", type=int, metavar="N", help="end after this many samples")
    add("--duration", type=float, metavar="SECONDS", help="end after this long")
    add("--alarm", type=float, metavar="PERCENT", help="how full the binding limit may get (default: 80)")
    add("--log", metavar="FILE", help="write JSON Lines to this new file")
    add("--read", metavar="FILE", help="give the verdict on a saved log, and watch nothing")
    add("--plot", metavar="FILE", help="draw the run in a .png, .svg or .pdf file (needs Matplotlib)")
    add_json_flag(parser)
    parser.epilog = "Ctrl-C or the exit of the process also ends it, with the verdict."


def execute(arguments: argparse.Namespace) -> int:
    if arguments.plot is not None:
        _check_plot(arguments)
    report = _watch(arguments) if arguments.read is None else _read(arguments)
    if arguments.json:
        print_json(log.report_record(report), one_line=arguments.read is None)
    else:
        print(views.wrapped(str(report), shutil.get_terminal_size().columns) if sys.stdout.isatty() else report)
    if arguments.plot is not None:
        try:
            report.plot(arguments.plot)
        except OSError as error:
            raise UsageError(f"cannot write the plot: {error}") from None
    return FINE if report.verdict in ("compute_bound", "unknown") else FINDINGS


def _check_plot(arguments: argparse.Namespace) -> None:
    """Now, and not after hours of watching."""
    path = Path(arguments.plot)
    if path.suffix.lower() not in _PLOT_SUFFIXES:
        raise UsageError(f"--plot needs a name that ends in .png, .svg or .pdf, not {arguments.plot!r}")
    if not path.parent.is_dir():
        raise UsageError(f"there is no folder {str(path.parent)!r} for --plot")
    if any(name and Path(name).resolve() == path.resolve() for name in (arguments.log, arguments.read)):
        raise UsageError("--plot would overwrite the log. Give it another name")
    try:
        new_figure()
    except ImportError as error:
        raise UsageError(str(error)) from None


def _read(arguments: argparse.Namespace) -> Report:
    for name in _LIVE_OPTIONS:
        if getattr(arguments, name) is not None:
            raise UsageError(f"--{name} is for watching, and cannot go with --read")
    try:
        return log.read(arguments.read)
    except OSError as error:
        raise UsageError(f"cannot read {arguments.read}: {error.strerror}") from None
    except ValueError as error:
        raise UsageError(str(error)) from None


def _watch(arguments: argparse.Namespace) -> Report:
    session = _open(arguments)
    most_samples, most_seconds = arguments.count or math.inf, arguments.duration or math.inf
    view = _json_lines if arguments.json else _screen if _can_redraw() else _text_lines
    with closing(session), suppress(KeyboardInterrupt), _termination_as_interrupt(), view(session) as show:
        sample: Sample | None = session.latest
        taken = 1
        while sample is not None:
            show(sample, session.alarm())
            if taken >= most_samples or sample.seconds >= round(most_seconds, 3):
                break
            session.rest(time.sleep, most_seconds)
            sample, taken = session.sample(), taken + 1
    return session.report()


def _open(arguments: argparse.Namespace) -> Session:
    if arguments.pid is not None and not 0 < arguments.pid <= _LARGEST_PID:
        raise UsageError(f"--pid must be the id of a process, not {arguments.pid}")
    for name in ("count", "duration"):
        if (value := getattr(arguments, name)) is not None and not value > 0:
            raise UsageError(f"--{name} must be above 0, not {value}")
    try:
        settings = Settings(
            interval_seconds=checked_interval(1 if arguments.interval is None else arguments.interval, "--interval"),
            alarm_percent=checked_percent(80 if arguments.alarm is None else arguments.alarm, "--alarm"),
            log_path=arguments.log,
        )
        return Session(OtherProcess(arguments.pid), settings, _complain)
    except (ValueError, ProcessLookupError, FileExistsError) as error:
        raise UsageError(str(error)) from None
    except OSError as error:
        raise UsageError(f"cannot write {arguments.log}: {error.strerror}") from None


def _complain(message: str) -> None:
    print(f"memsafe monitor: {message}", file=sys.stderr, flush=True)


@contextmanager
def _termination_as_interrupt() -> Iterator[None]:
    """So that `kill` and `timeout` get the verdict too, and the terminal its screen back."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


def _can_redraw() -> bool:
    """The old Windows console sets neither variable, and would print the escape codes."""
    return sys.stdout.isatty() and (os.environ.get("TERM", "dumb") != "dumb" or "WT_SESSION" in os.environ)


@contextmanager
def _json_lines(session: Session) -> Iterator[_Show]:
    def show(sample: Sample, alarm: str | None) -> None:
        print_json(log.sample_record(sample), one_line=True)
        if alarm:
            print_json(log.alarm_record(sample, alarm), one_line=True)

    print_json(log.header_record(session.header), one_line=True)
    yield show


@contextmanager
def _text_lines(session: Session) -> Iterator[_Show]:
    def show(sample: Sample, alarm: str | None) -> None:
        print(*views.lines(sample), *([f"ALARM: {alarm}"] if alarm else []), sep="\n", flush=True)

    print(views.heading(session.latest))
    try:
        yield show
    finally:
        print()


@contextmanager
def _screen(session: Session) -> Iterator[_Show]:
    def show(sample: Sample, alarm: str | None) -> None:
        lines = views.screen(sample, session.header.alarm_percent, *shutil.get_terminal_size())
        print(_HOME + f"{_CLEAR_LINE}\n".join(lines) + _CLEAR_BELOW, end="\a" if alarm else "", flush=True)

    print(end=_OPEN_SCREEN)
    try:
        yield show
    finally:
        print(end=_CLOSE_SCREEN, flush=True)
