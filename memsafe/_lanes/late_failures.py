"""Names the sample at fault when a batch fails after its reads, and under `on_error="replace"` replaces it.

A sample that merely looks odd is never replaced: the batch must also come out well without it.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from memsafe._base import notices
from memsafe._core.model import BadSample
from memsafe._lanes import odd_samples
from memsafe._lanes.fetch import Fetcher, bad_sample
from memsafe._lanes.jobs import describe_batch, describe_index
from memsafe._lanes.odd_samples import Suspects
from memsafe._lanes.substitutes import Substitution

_MAX_NAMED = 3
_VOTERS = 3


def name_in_collation(error: Exception, index: Any, samples: Any, batched: bool) -> None:
    """Add a note with the indices, and with how the likeliest samples differ. This runs none of the dataset's code."""
    found: Suspects = {}
    with contextlib.suppress(Exception):  # The user's error matters more than the note.
        if batched and type(samples) in (list, tuple):
            if groups := odd_samples.suspects(samples):
                found = groups[0]
            elif difference := odd_samples.first_difference(samples):
                found = dict([difference])
    name(error, index, found, batched, "could not be collated")


def name(error: Exception, index: Any, found: Suspects, batched: bool, what: str) -> None:
    whole = describe_batch(index) if batched else describe_index(index)
    indices = index if batched else [index]
    named = list(found.items())[:_MAX_NAMED] if type(indices) in (list, tuple, range) else []
    details = "".join(
        f" At {describe_index(indices[offset])}, {how}." for offset, how in named if offset < len(indices)
    )
    notices.add_note(error, f"{whole} {what}.{details}")


def as_bad(found: Suspects, error: Exception) -> dict[int, BadSample]:
    return {offset: bad_sample(error, f"{how}. ") for offset, how in found.items()}


def collate_without_odd(
    fetcher: Fetcher, collate: Callable[[Any], Any], index: Any, how: Substitution, error: Exception
) -> tuple[Any, Sequence[BadSample]] | None:
    """Make the batch that `fetcher` has just read without its odd samples. Return None if no such choice mends it."""
    start = fetcher.batch_start

    def read(substitution: Substitution) -> tuple[Any, list[BadSample]]:
        fetcher.rewind(start)
        return fetcher.fetch_replacing(index, substitution)

    def groups() -> Iterator[Suspects]:
        samples = read(how)[0]  # Again, since `collate_fn` may have changed them.
        if not fetcher.is_batched:
            yield {0: "it cannot be collated"}
        elif type(samples) in (list, tuple):
            others = fetcher.read_aside(how.neighbours[:_VOTERS]) if len(samples) <= _VOTERS else []
            alike = odd_samples.suspects(samples, others)
            alone = odd_samples.failing_alone(samples, collate)
            yield from filter(None, [alone, *alike, alone and alike and {**alike[-1], **alone}])

    for group in groups():
        with fetcher.suppressing():
            samples, bad_samples = read(how.also_bad(as_bad(group, error)))
            return collate(samples), bad_samples
    return None
