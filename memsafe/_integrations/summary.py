"""What `memsafe run` says of each loader when a process that ran any ends."""

import contextlib
import multiprocessing
import multiprocessing.util
import os
import sys
import textwrap
from collections.abc import Iterator
from importlib.machinery import ModuleSpec
from typing import Any

from torch.utils.data import DataLoader

from memsafe._base.text import count, format_bytes
from memsafe._dataloader import SafeDataLoader
from memsafe._executors.local.launcher import start_method
from memsafe._lanes.jobs import describe_index
from memsafe._lanes.substitutes import index_key
from memsafe._loader import history
from memsafe._loader.history import Group
from memsafe._loader.options import Options
from memsafe._loader.state import LoaderState
from memsafe._runtime.reporter import Reporter, Stats
from memsafe._torch import torch_private

_MAX_EXAMPLES, _MAX_EXAMPLE_CHARACTERS = 3, 160
_MAX_PROFILES, _PROFILE_SECONDS, _PROFILE_SECONDS_IF_SPAWNED = 3, 10.0, 30.0
_BEFORE_POOLS_AND_MANAGERS_END = 100


def print_at_exit(*, profiles: bool) -> None:
    history.observer = _Summary(profiles).observe


class _Summary:
    def __init__(self, profiles: bool) -> None:
        self._profiles, self._pid = profiles, 0
        self._rank: int | None = None
        self._guarded_script: str | None = None

    def observe(self, group: Group, loader: DataLoader[Any], options: Options, reporter: Reporter) -> None:
        if self._pid != os.getpid():
            self._pid, self._rank = os.getpid(), None
            # Unlike `atexit`, this also runs in the processes of `multiprocessing`, and never in a fork of this one.
            multiprocessing.util.Finalize(None, self._print, exitpriority=_BEFORE_POOLS_AND_MANAGERS_END)
        if (rank := _rank()) is not None:  # Now, since the process group will have gone.
            self._rank = rank
        if self._profiles and not self._rank:
            group.to_profile = _StandIn(group, loader, options, reporter)
            if loader.num_workers and start_method(loader.multiprocessing_context) != "fork":
                self._guarded_script = getattr(sys.modules["__main__"], "__file__", None)

    def _print(self) -> None:
        name = multiprocessing.current_process().name if multiprocessing.parent_process() else ""
        process = name if self._rank is None else f"rank {self._rank}"
        heading, groups = "memsafe" + f", {process}" * bool(process), dict(history.current().groups)
        _write("".join(f"{heading}: {name}: {_summarise(group)}\n" for name, group in groups.items()))
        kept = [name for name, group in groups.items() if group.to_profile is not None and not self._rank]
        if kept:
            self._set_what_a_spawned_child_imports()
        with contextlib.suppress(KeyboardInterrupt):
            for name in sorted(kept, key=lambda name: -groups[name].stats().wait_seconds)[:_MAX_PROFILES]:
                _write(f"{heading}: profile of {name}\n{textwrap.indent(_profile(groups[name].to_profile), '  ')}\n")

    def _set_what_a_spawned_child_imports(self) -> None:
        """A script that has spawned no worker may have no guard, and must not run a second time."""
        main = sys.modules["__main__"]
        if self._guarded_script:
            main.__file__ = self._guarded_script  # Python removes it as the script ends.
        elif not multiprocessing.parent_process():
            main.__spec__ = ModuleSpec("__main__", None)  # `multiprocessing` never imports a module of this name.


class _StandIn(SafeDataLoader[Any]):
    """For `profile`: a loader's settings as they were in effect and its group's figures, without its workers."""

    def __init__(self, group: Group, loader: DataLoader[Any], options: Options, reporter: Reporter) -> None:
        settings = {name: getattr(loader, name, None) for name in vars(DataLoader([]))}  # type: ignore[arg-type]
        vars(self).update(settings, **options._asdict(), _iterator=None, _loader_state=LoaderState(reporter))
        self._group = group

    def stats(self) -> Stats:
        return self._group.stats()

    def avoid_bad_samples(self) -> None:
        if bad := {sample.index for sample in self.stats().bad_samples}:
            batched = self.batch_sampler is not None
            others = _Without(torch_private.index_sampler(self), bad, batched)
            vars(self).update({"batch_sampler" if batched else "sampler": others}, batch_size=None)


class _Without:
    """A sampler, or a batch sampler, less some samples."""

    def __init__(self, sampler: Any, keys: set[Any], batched: bool) -> None:
        self._sampler, self._keys, self._batched = sampler, keys, batched

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> Iterator[Any]:
        for index in self._sampler:
            if kept := [each for each in (index if self._batched else [index]) if index_key(each) not in self._keys]:
                yield kept if self._batched else index


def _rank() -> int | None:
    world_size, rank = torch_private.world_size_and_rank()
    named = os.environ.get("RANK") or os.environ.get("LOCAL_RANK", "")
    return rank if world_size > 1 else int(named) if named.isdecimal() else None


def _summarise(group: Group) -> str:
    stats = group.stats()
    waited = f"waited {stats.wait_seconds:.1f} s"
    if stats.loop_seconds:
        waited += f" ({min(1, stats.wait_seconds / stats.loop_seconds):.0%} of the loop)"
    figures = [
        count(stats.batches, "batch", "batches") + f" from {group.loaders} loaders" * (group.loaders > 1),
        waited,
        *([f"peak {format_bytes(stats.peak_bytes)}"] if stats.peak_bytes else []),
        f"{count(stats.restarts, 'worker')} replaced",
        count(len(stats.bad_samples), "bad sample"),
    ]
    recoveries = list(dict.fromkeys(change.reason for change in stats.plan_changes if change.is_restart))
    examples = [f"recovered: {reason}" for reason in recoveries[-_MAX_EXAMPLES:]]
    examples += [f"bad: {describe_index(each.index)}: {each.message}" for each in stats.bad_samples[:_MAX_EXAMPLES]]
    return "\n  ".join([", ".join(figures), *(" ".join(each.split())[:_MAX_EXAMPLE_CHARACTERS] for each in examples)])


def _profile(loader: _StandIn) -> str:
    from memsafe._tools.profile import profile  # Only now: a run without `--profile` must not pay for it.

    forks = start_method(loader.multiprocessing_context) == "fork"
    try:
        loader.avoid_bad_samples()
        return str(profile(loader, _PROFILE_SECONDS if forks else _PROFILE_SECONDS_IF_SPAWNED))
    except Exception as error:  # The dataset's own, as when the program has removed its files.
        return f"it could not be measured: {type(error).__name__}: {error}".rstrip()


def _write(text: str) -> None:
    """In one piece, so that ranks do not mix their lines. A closed stream must not change how the run ends."""
    with contextlib.suppress(AttributeError, OSError, ValueError):
        sys.stderr.write(text)
        sys.stderr.flush()
