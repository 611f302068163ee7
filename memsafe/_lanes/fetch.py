"""Reads the samples of a map-style batch, as a step of its own before collation, so that a failure has an index."""

import contextlib
import functools
from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any

from torch.utils.data import Subset

from memsafe._base import notices
from memsafe._base.out_of_memory import is_out_of_memory
from memsafe._core.model import BadSample
from memsafe._inspection import randomness
from memsafe._inspection.held_generators import HeldGenerators
from memsafe._lanes.concurrent_reads import ConcurrentReads, DrawOrderError
from memsafe._lanes.jobs import describe_index
from memsafe._lanes.progress import SAMPLE, Progress
from memsafe._lanes.substitutes import NoSubstituteError, Substitution, index_key

Read = Callable[[Any], Any]
OnSample = Callable[[Any], None]
_MAX_MESSAGE_LENGTH = 300
_WHOLE_BATCH = -1


def _sample_reader(dataset: Any, batched: bool) -> Read | None:
    """What reads one sample as stock would. None if stock reads a whole batch in one call."""
    if not (batched and getattr(dataset, "__getitems__", None)):
        method = getattr(type(dataset), "__getitem__", None)
        return method.__get__(dataset) if hasattr(method, "__code__") else lambda index: dataset[index]  # type: ignore[union-attr]
    if getattr(dataset.__getitems__, "__func__", None) is not Subset.__getitems__:
        return None
    inner = _sample_reader(dataset.dataset, batched)
    return inner and (lambda index: inner(dataset.indices[index]))


class Fetcher:
    """Only a worker has a `progress` page. There a sample that runs out of memory is left to the pool to try again.

    `first_read`, where it is given, takes an offset and stands in for the first attempt at that sample.
    """

    def __init__(self, dataset: Any, batched: bool, progress: Progress | None = None) -> None:
        self._dataset, self._batched = dataset, batched
        self._progress, self._in_worker = progress or Progress(), progress is not None
        self._read = _sample_reader(dataset, batched)
        self.held: HeldGenerators | None = None
        self.turns: ConcurrentReads | None = None
        """Set while other threads read ahead, and must be told of every draw and rewind here."""

    def calls(self, index: Any, skipped: Container[int]) -> dict[int, Callable[[], Any]]:
        """The reads that `first_read` will be asked for, in order."""
        if self._read is None:
            return {} if skipped else {_WHOLE_BATCH: functools.partial(self._dataset.__getitems__, index)}
        numbered = enumerate(index if self._batched else [index])
        return {offset: functools.partial(self._read, one) for offset, one in numbered if offset not in skipped}

    def fetch_samples(self, index: Any, on_sample: OnSample | None = None, first_read: Read | None = None) -> Any:
        """What stock would collate."""
        progress, read = self._progress, self._read
        if read is None:
            return self._read_together(index, first_read)
        samples: list[Any] = []
        ones = index if self._batched else (index,)
        try:
            if self._in_worker:
                progress.begin(1)
                cells = progress.cells
                for offset, one in enumerate(ones):
                    cells[SAMPLE] = offset
                    samples.append(first_read(offset) if first_read else read(one))
                    if on_sample:
                        on_sample(samples[-1])
                progress.begin(0)
            else:
                for one in ones:
                    samples.append(read(one))
        except Exception as error:
            if "one" in locals():
                notices.name_sample(error, describe_index(one))
            raise
        return samples if self._batched else samples[0]

    def isolate(self, index: Any, on_sample: OnSample | None, skipped: Container[int]) -> None:
        """Read singly what `__getitems__` reads together, so that a crash or a hang shows which sample it is in."""
        for offset, one in enumerate(index) if self._read is None else ():
            if offset not in skipped:
                with self._rewinding(), self._suppressing():
                    self._read_one(offset, one, on_sample)

    def fetch_replacing(
        self, index: Any, how: Substitution, on_sample: OnSample | None = None, first_read: Read | None = None
    ) -> tuple[Any, list[BadSample]]:
        own = list(index) if self._batched else [index]
        everything, bad, start = [*own, *how.neighbours], dict(how.known_bad), self.snapshot()
        if self._read is None:
            if not any(offset < len(own) for offset in bad):
                with self._suppressing():
                    return self._read_together(index, first_read, names_sample=False), []
                self.rewind(start)
            first_read = None
        chosen, samples = [], []
        for offset, one in enumerate(own):
            found = [] if offset in bad else self._try_twice(offset, one, bad, on_sample, first_read)
            if not found:
                one, found = self._substitute(offset, everything, how, bad, on_sample)
            chosen.append(one)
            samples += found
        self._progress.begin(0)
        if self._read is None:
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

    def drawing(self) -> contextlib.AbstractContextManager[None]:
        return self.turns.drawing() if self.turns else _NOTHING

    def _reseeding(self) -> contextlib.AbstractContextManager[None]:
        return self.turns.reseeding() if self.turns else _NOTHING

    def _substitute(
        self, offset: int, everything: list[Any], how: Substitution, bad: dict[int, BadSample], on_sample: Any
    ) -> tuple[Any, list[Any]]:
        failed = {index_key(everything[number]) for number in bad}
        for candidate in how.candidates(everything, offset):
            one = everything[candidate]
            if index_key(one) not in failed:
                if found := self._try_twice(candidate, one, bad, on_sample, None):
                    return one, found
                failed.add(index_key(one))
        raise NoSubstituteError(
            f"{describe_index(everything[offset])} is bad, and none of the {len(everything) - 1} samples around it can "
            f"stand in for it. Is the data where the dataset looks for it? It failed with: {bad[offset].message}"
        )

    def _try_twice(
        self, offset: int, index: Any, bad: dict[int, BadSample], on_sample: Any, first_read: Read | None
    ) -> list[Any]:
        """Each attempt starts from the same random state, and one that fails leaves no trace in it."""
        before, message = self.snapshot(), ""
        for attempt in (first_read, None):
            try:
                sample = self._read_one(offset, index, on_sample, attempt)
            except Exception as error:
                if self._must_pass(error):
                    raise
                message = f"{type(error).__name__}: {error}"[:_MAX_MESSAGE_LENGTH]
                self.rewind(before)
            else:
                return [sample]
        bad[offset] = BadSample(None, "error", message)
        return []

    def _read_one(self, offset: int, index: Any, on_sample: OnSample | None, first_read: Read | None = None) -> Any:
        self._progress.begin(1)
        self._progress.cells[SAMPLE] = offset
        if first_read:
            sample = first_read(offset)
        else:
            with self.drawing():
                sample = self._read(index) if self._read else self._dataset.__getitems__([index])
        if on_sample:
            on_sample(sample)
        return sample

    def _read_together(self, index: Any, first_read: Read | None, names_sample: bool = True) -> Any:
        self._progress.begin(len(index) if hasattr(index, "__len__") else 1)
        try:
            if first_read:
                samples = first_read(_WHOLE_BATCH)
            else:
                with self.drawing():
                    samples = self._dataset.__getitems__(index)
        except Exception as error:
            if names_sample and isinstance(index, Sequence) and not (self._must_pass(error) or is_out_of_memory(error)):
                notices.name_sample(error, self._bisect(list(index), type(error)))
            raise
        self._progress.begin(0)
        return samples

    def _bisect(self, suspects: list[Any], kind: type) -> str:
        def fails(part: list[Any]) -> bool:
            try:
                self._read_together(part, None, names_sample=False)
            except Exception as error:
                return type(error) is kind
            return False

        with self._rewinding():
            while len(suspects) > 1:
                half = len(suspects) // 2
                if not (failing := next(filter(fails, (suspects[:half], suspects[half:])), None)):
                    break
                suspects = failing
        return describe_index(suspects[0]) if len(suspects) == 1 else f"the batch with indices {suspects!s:.1000}"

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
