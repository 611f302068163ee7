"""What `tensor_budget` returns."""

from dataclasses import dataclass

from memsafe._base.text import Tabular, format_bytes
from memsafe._tools.estimate.target import Target


@dataclass(frozen=True)
class Suggestion:
    """One change, and what it would do if it were the only one."""

    change: str
    saved_bytes: int
    total_bytes: int
    fits: bool


@dataclass(frozen=True, kw_only=True)
class Budget(Tabular):
    """The most memory that something needs at one moment, and whether that fits."""

    total_bytes: int
    breakdown: dict[str, int]
    """What the peak is made of, in bytes. It adds up to `total_bytes`."""
    available_bytes: int
    fits: bool
    device: str
    batch_size: int | None
    max_batch_size: int | None
    """The largest that fits in `available_bytes`, with nothing to spare. Zero if none does, None if there is none."""
    method: str
    """`"counted"`, `"sampled"`, `"traced"` or `"extrapolated"`."""
    modules: tuple[tuple[str, int], ...] = ()
    """The names of the heaviest modules, with the bytes that each holds at the peak."""
    suggestions: tuple[Suggestion, ...] = ()
    notes: tuple[str, ...] = ()
    _source: str = ""

    def _rows(self) -> list[tuple[str, str]]:
        size = f" at batch size {self.batch_size}" if self.batch_size else ""
        rows = [("total", f"{format_bytes(self.total_bytes)} on {self.device}{size}, {self.method}")]
        if len(self.breakdown) > 1:
            rows += [
                (f"  {part.replace('_', ' ')}", format_bytes(size)) for part, size in self.breakdown.items() if size
            ]
        rows.append(("available", f"{format_bytes(self.available_bytes)}: {self._source}"))
        excess = format_bytes(self.total_bytes - self.available_bytes)
        rows.append(("fits", "yes" if self.fits else f"no, by {excess}"))
        if self.max_batch_size is not None:
            rows.append(("largest batch", f"{self.max_batch_size:,}" if self.max_batch_size else "none fits"))
        if self.modules:
            rows.append(("heaviest modules", "; ".join(f"{name}: {format_bytes(size)}" for name, size in self.modules)))
        for each in self.suggestions:
            outcome = "and fits" if each.fits else f"but still needs {format_bytes(each.total_bytes)}"
            rows.append(("would help", f"{each.change}: saves {format_bytes(each.saved_bytes)}, {outcome}"))
        return rows + [("note", note) for note in self.notes]

    def __repr__(self) -> str:
        return str(self)


def judge(
    breakdown: dict[str, int],
    target: Target,
    method: str,
    *,
    batch_size: int | None,
    max_batch_size: int | None,
    modules: tuple[tuple[str, int], ...] = (),
    alternatives: dict[str, int] | None = None,
    notes: tuple[str, ...] = (),
) -> Budget:
    """`alternatives` gives the total after each change. Those that save next to nothing are left out."""
    total_bytes, available_bytes = sum(breakdown.values()), target.available_bytes
    suggestions = (
        Suggestion(change, total_bytes - other_bytes, other_bytes, other_bytes <= available_bytes)
        for change, other_bytes in (alternatives or {}).items()
        if other_bytes <= max(available_bytes, 0.99 * total_bytes)
    )
    fits = total_bytes <= available_bytes
    return Budget(
        total_bytes=total_bytes,
        breakdown=breakdown,
        available_bytes=available_bytes,
        fits=fits,
        device=str(target.device),
        batch_size=batch_size,
        max_batch_size=max_batch_size,
        method=method,
        modules=modules,
        suggestions=() if fits else tuple(sorted(suggestions, key=lambda each: each.total_bytes)),
        notes=notes,
        _source=target.source,
    )
