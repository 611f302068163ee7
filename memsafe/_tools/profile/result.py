"""What `profile` returns."""

from dataclasses import dataclass

from memsafe._base.text import Tabular
from memsafe._tools.profile.advice import Change
from memsafe._tools.profile.lines import HotLine
from memsafe._tools.profile.tasks import SlowSample
from memsafe._tools.profile.transforms import TransformTime

_SOURCE_CHARACTERS = 100
_LEAST_NESTED_SHARE = 0.01


@dataclass(frozen=True, kw_only=True, repr=False)
class LoaderProfile(Tabular):
    """Where a loader's time goes, and the one change that would help most."""

    wait_share: float | None
    """Of the loop's time so far. None for torch's own loader, and for one that has not run."""
    read_seconds: float
    """For one sample, as are the next two: the time that it is blocked, as on a disk or a network."""
    compute_seconds: float
    collate_seconds: float
    hot_lines: tuple[HotLine, ...]
    transforms: tuple[TransformTime, ...]
    """Those of each `Compose`, in its order."""
    samples: int
    """How many were timed."""
    slowest: tuple[SlowSample, ...]
    change: Change
    advice: str
    speedup: float
    """How many times as fast the loop is likely to be after the change. Without `wait_share`, the loader alone."""
    notes: tuple[str, ...]

    def __repr__(self) -> str:
        return str(self)

    def _rows(self) -> list[tuple[str, str]]:
        parts = {"reading": self.read_seconds, "computing": self.compute_seconds, "collating": self.collate_seconds}
        seconds = sum(parts.values())
        shares = ", ".join(f"{part / (seconds or 1):.0%} {name}" for name, part in parts.items())
        unknown = self.wait_share is None
        rows = [
            ("waiting", "unknown until a memsafe loader has run" if unknown else f"{self.wait_share:.0%} of the loop"),
            ("a sample", f"{_format_seconds(seconds)}: {shares}"),
        ]
        for line in self.hot_lines:
            inside = f"  (in {line.inside})" * bool(line.inside)
            rows.append(("hot line", f"{line.share:3.0%}  {line.place}  {line.source[:_SOURCE_CHARACTERS]}{inside}"))
        for each in self.transforms:
            if len(each.position) == 1 or each.share >= _LEAST_NESTED_SHARE:
                name = "  " * (len(each.position) - 1) + each.name
                rows.append(("transform", f"{each.share:3.0%}  {name}  {_format_seconds(each.seconds)}"))
        if slowest := ", ".join(f"[{each.index}] {_format_seconds(each.seconds)}" for each in self.slowest):
            rows.append(("slowest", f"of {self.samples:,} read: {slowest}"))
        rows.append(("change", self.advice))
        if self.change != "none":
            rows.append(("likely gain", f"{'loading' if unknown else 'the loop'} {self.speedup:.1f} times as fast"))
        return rows + [("note", note) for note in self.notes]


def _format_seconds(seconds: float) -> str:
    return f"{seconds * 1000:.3g} ms" if seconds < 0.9995 else f"{seconds:,.1f} s"
