"""Reads the samples of a map-style batch, as a step of its own before collation, so that a failure has an index."""

import contextlib
import functools
import operator
from collections.abc import Callable, Container, Iterator
from typing import Any

from memsafe._base import notices
from memsafe._base.out_of_memory import is_out_of_memory
from memsafe._core.model import BadSample
from memsafe._inspection import randomness
from memsafe._inspection.held_generators import HeldGenerators
from memsafe._lanes.concurrent_reads import ConcurrentReads, DrawOrderError
from memsafe._lanes.jobs import describe_batch, describe_index, samples_in
from memsafe._lanes.progress import SAMPLE, Progress
from memsafe._lanes.subsets import unwrap_subsets
from memsafe._lanes.substitutes import NoSubstituteError, Substitution, index_key

Read = Callable[[Any], Any]
OnSample = Callable[[Any], None]
_MAX_MESSAGE_LENGTH = 300
_WHOLE_BATCH = -1


def reads_whole_batches(dataset: Any, index: Any) -> bool:
    """Return whether stock would read this batch through a `__getitems__` that is more than `dataset[i]` for each `i`.

    torch's own `Subset` has one that is no more than that, unless the dataset inside has one too.
    """
    if not (hasattr(dataset, "__getitems__") and dataset.__getitems__):
        return False
    subsets, inner = unwrap_subsets(dataset)
    if not subsets or type(index) is not list or list in map(type, index):  # `subset[i]` treats a list as a batch.
        return True
    return callable(getattr(inner, "__getitems__", None))


class Fetcher:
    """Only a worker has a `progress` page. There a sample that runs out of memory is left to the pool to try again.

    `first_read`, where it is given, takes an offset and stands in for the first attempt at that sample.
    """

    def __init__(self, dataset: Any, batched: bool, progress: Progress | None = None) -> None:
        self._dataset, self._batched = dataset, batched
        self._progress, self._in_worker = progress or Progress(), progress is not None
        self.held: HeldGenerators | None = None
        self.turns: ConcurrentReads | None = None
        """Set while other threads read ahead, and must be told of every draw and rewind here."""

    def calls(self, index: Any, skipped: Container[int]) -> dict[int, Callable[[], Any]]:
        """The reads that `first_read` will be asked for, in order."""
        if self._reads_whole(index):
            return {} if skipped else {_WHOLE_BATCH: functools.partial(self._dataset.__getitems__, index)}
        numbered = enumerate(index if self._batched else [index])
        return {
            offset: functools.partial(operator.getitem, self._dataset, one)
            for offset, one in numbered
            if offset not in skipped
        }

    def fetch_samples(self, index: Any, on_sample: OnSample | None = None, first_read: Read | None = None) -> Any:
        """What stock would collate."""
        progress, dataset = self._progress, self._dataset
        if self._reads_whole(index):
            return self._read_together(index, first_read)
        samples: list[Any] = []
        ones = index if self._batched else (index,)
        try:
            if self._in_worker:
                progress.begin(1)
                cells = progress.cells
                for offset, one in enumerate(ones):
                    cells[SAMPLE] = offset
                    samples.append(first_read(offset) if first_read else dataset[one])
                    if on_sample:
                        on_sample(samples[-1])
                progress.begin(len(samples))  # Collating them may take as long again.
            else:
                for one in ones:
                    samples.append(dataset[one])
        except Exception as error:
            if "one" in locals():
                notices.name_sample(error, describe_index(one))
            raise
        return samples if self._batched else samples[0]

    def isolate(self, index: Any, on_sample: OnSample | None, skipped: Container[int]) -> None:
        """Read singly what `__getitems__` reads together, so that a crash or a hang shows which sample it is in."""
        for offset, one in enumerate(index) if self._reads_whole(index) else ():
            if offset not in skipped:
                with self._rewinding(), self._suppressing():
                    self._read_one(offset, one, on_sample, is_whole=True)

    def fetch_replacing(
        self, index: Any, how: Substitution, on_sample: OnSample | None = None, first_read: Read | None = None
    ) -> tuple[Any, list[BadSample]]:
        own = list(index) if self._batched else [index]
        everything, bad, start = [*own, *how.neighbours], dict(how.known_bad), self.snapshot()
        if is_whole := self._reads_whole(index):
            if not any(offset < len(own) for offset in bad):
                with self._suppressing():
                    return self._read_together(index, first_read, names_sample=False), []
                self.rewind(start)
            first_read = None
        chosen, samples = [], []
        for offset, one in enumerate(own):
            found = [] if offset in bad else self._try_twice(offset, one, bad, on_sample, is_whole, first_read)
            if not found:
                one, found = self._substitute(offset, everything, how, bad, on_sample, is_whole)
            chosen.append(one)
            samples += found
        self._progress.begin(len(samples))
        if is_whole:
            self.rewind(start)
            samples = self._read_together(chosen, None, names_sample=False)
        named = [sample._replace(index=index_key(everything[offset])) for offset, sample in bad.items()]
        return samples if self._batched else samples[0], named

    def snapshot(self) -> tuple[Any, Any]:
        with self._reseeding():
            return randomness.snapshot(), self.held and self.held.snapshot()

    def rewind(self, snapshot: tuple[Any, Any]) -> None:
        with self._reseeding():
            randomness.rewind(snapshot[0])
            if self.held:
                self.held.rewind(snapshot[1])

    def _drawing(self) -> contextlib.AbstractContextManager[None]:
        return self.turns.drawing() if self.turns else _NOTHING

    def _reseeding(self) -> contextlib.AbstractContextManager[None]:
        return self.turns.reseeding() if self.turns else _NOTHING

    def _substitute(
        self,
        offset: int,
        everything: list[Any],
        how: Substitution,
        bad: dict[int, BadSample],
        on_sample: Any,
        is_whole: bool,
    ) -> tuple[Any, list[Any]]:
        failed = {index_key(everything[number]) for number in bad}
        for candidate in how.candidates(everything, offset):
            one = everything[candidate]
            if index_key(one) not in failed:
                if found := self._try_twice(candidate, one, bad, on_sample, is_whole, None):
                    return one, found
                failed.add(index_key(one))
        raise NoSubstituteError(
            f"{describe_index(everything[offset])} is bad, and none of the {len(everything) - 1} samples around it can "
            f"stand in for it. Is the data where the dataset looks for it? It failed with: {bad[offset].message}"
        )

    def _try_twice(
        self,
        offset: int,
        index: Any,
        bad: dict[int, BadSample],
        on_sample: Any,
        is_whole: bool,
        first_read: Read | None,
    ) -> list[Any]:
        """Each attempt starts from the same random state, and one that fails leaves no trace in it."""
        before, message = self.snapshot(), ""
        for attempt in (first_read, None):
            try:
                sample = self._read_one(offset, index, on_sample, is_whole, attempt)
            except Exception as error:
                if self._must_pass(error):
                    raise
                message = f"{type(error).__name__}: {error}"[:_MAX_MESSAGE_LENGTH]
                self.rewind(before)
            else:
                return [sample]
        bad[offset] = BadSample(None, "error", message)
        return []

    def _read_one(
        self, offset: int, index: Any, on_sample: OnSample | None, is_whole: bool, first_read: Read | None = None
    ) -> Any:
        self._progress.begin(1)
        self._progress.cells[SAMPLE] = offset
        if first_read:
            sample = first_read(offset)
        else:
            with self._drawing():
                sample = self._dataset.__getitems__([index]) if is_whole else self._dataset[index]
        if on_sample:
            on_sample(sample)
        return sample

    def _read_together(self, index: Any, first_read: Read | None, names_sample: bool = True) -> Any:
        self._progress.begin(samples_in(index))
        try:
            if first_read:
                samples = first_read(_WHOLE_BATCH)
            else:
                with self._drawing():
                    samples = self._dataset.__getitems__(index)
        except Exception as error:
            if names_sample and not (self._must_pass(error) or is_out_of_memory(error)):
                notices.name_sample(error, describe_batch(index))
            raise
        self._progress.begin(samples_in(index))
        return samples

    def _reads_whole(self, index: Any) -> bool:
        return self._batched and reads_whole_batches(self._dataset, index)

    def _must_pass(self, error: Exception) -> bool:
        return isinstance(error, DrawOrderError) or (self._in_worker and is_out_of_memory(error))

    @contextlib.contextmanager
    def _rewinding(self) -> Iterator[None]:
        before = self.snapshot()
        try:
            yield
        finally:
            self.rewind(before)

    @contextlib.contextmanager
    def _suppressing(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if self._must_pass(error):
                raise


_NOTHING = contextlib.nullcontext()
