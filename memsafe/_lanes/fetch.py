"""Reads the samples of a map-style batch. This is separate from collation so that an error can name its index."""

import contextlib
import functools
import itertools
from collections import deque
from collections.abc import Callable, Container, Iterable, Iterator
from types import CoroutineType
from typing import Any

from torch.utils.data import ConcatDataset, Subset

from memsafe._base import notices
from memsafe._base.out_of_memory import is_out_of_memory
from memsafe._core.model import BadSample
from memsafe._inspection import randomness
from memsafe._inspection.dataset_contents import holds_live_source
from memsafe._inspection.dataset_generators import DatasetGenerators
from memsafe._lanes import async_reads, outages
from memsafe._lanes.concurrent_reads import ConcurrentReads, DrawOrderError
from memsafe._lanes.jobs import describe_batch, describe_index, samples_in
from memsafe._lanes.progress import SAMPLE, Progress
from memsafe._lanes.subsets import reads_whole_batches
from memsafe._lanes.substitutes import NoSubstituteError, Substitution, index_key

Read = Callable[[Any], Any]
OnSample = Callable[[Any], None]
_MAX_MESSAGE_LENGTH = 300
_WHOLE_BATCH = _NO_SAMPLE = -1


class Fetcher:
    """Reads one batch's samples from a map-style dataset, and replaces bad samples if it is asked to.

    An offset is a sample's position within its batch. Where a method takes `first_read`, it calls that with an offset
    in place of its first attempt to read the sample. Concurrent reads deliver their results in this way.

    Only a worker passes `progress`. In a worker, an out-of-memory error always propagates, so that the pool can retry.
    """

    def __init__(
        self,
        dataset: Any,
        batched: bool,
        progress: Progress | None = None,
        collate_fn: Any = None,
        notify: Callable[[str, str], None] = lambda *_: None,
    ) -> None:
        self._dataset, self._batched, self._collate_fn, self._notify = dataset, batched, collate_fn, notify
        self._is_composed = type(dataset) is ConcatDataset or type(dataset) is Subset
        self._witnesses: deque[Any] = deque(maxlen=outages.WITNESSES)
        self._has_outage_lasted = False
        """Whether an outage has passed `outage_timeout`, and nothing has been read since."""
        self.batch_start: Any = None
        """The random state from which `fetch_replacing` last began."""
        self._progress, self._in_worker = progress or Progress(), progress is not None
        self.dataset_generators: DatasetGenerators | None = None
        self.concurrent_reads: ConcurrentReads | None = None
        """Set while other threads are reading samples. They must be told whenever this thread draws or rewinds."""

    def calls(self, index: Any, skipped: Container[int]) -> dict[int, Callable[[], Any]]:
        """Return the reads that `first_read` will be asked for, by offset and in order."""
        if self._reads_whole(index):
            return {} if skipped else {_WHOLE_BATCH: functools.partial(self._get_items, index)}
        numbered = enumerate(index if self._batched else [index])
        return {offset: functools.partial(self._get_item, one) for offset, one in numbered if offset not in skipped}

    def fetch_samples(self, index: Any, on_sample: OnSample | None = None, first_read: Read | None = None) -> Any:
        """Return what stock would pass to `collate_fn`: the batch's samples, or one sample if batching is off."""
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
                    sample = first_read(offset) if first_read else dataset[one]
                    samples.append(self._awaited(sample) if type(sample) is CoroutineType else sample)
                    if on_sample:
                        on_sample(samples[-1])
                progress.begin(len(samples))  # Collation may take as long as all the reads.
            else:
                # Looking at every sample would add a tenth to the cheapest batches, so the first speaks for the rest.
                is_uniform = type(ones) is list and not self._is_composed
                for one in (rest := iter(ones)) if is_uniform else ones:
                    if type(sample := dataset[one]) is CoroutineType:
                        samples.append(self._awaited(sample))
                        continue
                    samples.append(sample)
                    if is_uniform:
                        for one in rest:
                            samples.append(dataset[one])
        except Exception as error:
            if "one" in locals():
                notices.name_sample(error, describe_index(one))
            raise
        return samples if self._batched else samples[0]

    def isolate(self, index: Any, on_sample: OnSample | None, skipped: Container[int]) -> None:
        """If `__getitems__` reads this batch, read its samples one by one, so a crash or hang names its sample."""
        for offset, one in enumerate(index) if self._reads_whole(index) else ():
            if offset not in skipped:
                with self._rewinding(), self.suppressing():
                    self._read_one(offset, one, on_sample, is_whole=True)

    def fetch_replacing(
        self, index: Any, how: Substitution, on_sample: OnSample | None = None, first_read: Read | None = None
    ) -> tuple[Any, list[BadSample]]:
        """Return the samples, with a substitute for each bad one, and the list of bad samples."""
        own = list(index) if self._batched else [index]
        everything, bad, start = [*own, *how.neighbours], dict(how.known_bad), self.snapshot()
        self.batch_start = start
        if is_whole := self._reads_whole(index):
            if not any(offset < len(own) for offset in bad):
                with self.suppressing():
                    samples = self._read_together(index, first_read, names_sample=False)
                    self._note_readable(own[-outages.WITNESSES :])
                    return samples, []
                self.rewind(start)
            first_read = None
        chosen, samples = [], []
        for offset, one in enumerate(own):
            found = [] if offset in bad else self._try(offset, everything, how, bad, on_sample, is_whole, first_read)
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

    def read_aside(self, indices: Iterable[Any]) -> list[Any]:
        """Return those of some samples that can be read, and leave the generators as they were."""
        samples = []
        with self._rewinding():
            for one in indices:
                with self.suppressing(), self._drawing():
                    self._progress.begin(1)
                    samples.append(self._get_items([one])[0] if self._reads_whole([one]) else self._get_item(one))
        return samples

    @property
    def is_batched(self) -> bool:
        return self._batched

    def snapshot(self) -> tuple[Any, Any]:
        """Return the state of the global generators and of the dataset's generators, for `rewind`."""
        with self._reseeding():
            return randomness.snapshot(), self.dataset_generators and self.dataset_generators.snapshot()

    def rewind(self, snapshot: tuple[Any, Any]) -> None:
        with self._reseeding():
            randomness.rewind(snapshot[0])
            if self.dataset_generators:
                self.dataset_generators.rewind(snapshot[1])

    def _drawing(self) -> contextlib.AbstractContextManager[None]:
        return self.concurrent_reads.drawing() if self.concurrent_reads else _NOTHING

    def _reseeding(self) -> contextlib.AbstractContextManager[None]:
        return self.concurrent_reads.reseeding() if self.concurrent_reads else _NOTHING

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
                if found := self._try(candidate, everything, how, bad, on_sample, is_whole, None):
                    return one, found
                failed.add(index_key(one))
        if self._has_outage_lasted:  # Other candidates would fail too.
            raise RuntimeError(
                f"the data has been unreadable for {how.outage_seconds:g} s, including samples that could be read "
                f"earlier. To wait longer, raise outage_timeout. At {describe_index(everything[offset])} the error is: "
                f"{bad[offset].message}"
            )
        raise NoSubstituteError(
            f"{describe_index(everything[offset])} is bad, and none of the {len(everything) - 1} samples around it can "
            f"stand in for it. Is the data where the dataset looks for it? It failed with: {bad[offset].message}"
        )

    def _try(
        self,
        offset: int,
        everything: list[Any],
        how: Substitution,
        bad: dict[int, BadSample],
        on_sample: Any,
        is_whole: bool,
        first_read: Read | None,
    ) -> list[Any]:
        """Return a list that holds the sample, or record it in `bad` and return an empty list.

        A failed attempt is rewound, so all attempts start from the same random state. After two, the sample is bad only
        if it fails again just after another sample has been read.
        """
        before, index, outage, is_last = self.snapshot(), everything[offset], None, False
        for attempts in itertools.count(1):
            try:
                sample = self._read_one(offset, index, on_sample, is_whole, first_read if attempts == 1 else None)
            except Exception as error:
                if self._must_propagate(error):
                    raise
                failure = bad_sample(error)
                self.rewind(before)
            else:
                self._note_readable((index,))
                return [sample]
            if attempts == 1:
                continue
            if is_last or not self._may_be_outage(how):
                break
            outage = outage or outages.Outage(how.outage_seconds, self._progress, self._notify)
            is_last = self._can_read_another(offset, everything, how, bad, is_whole)
            if not (is_last or outage.pause(failure.message)):
                self._has_outage_lasted = True
                break
        bad[offset] = failure
        return []

    def _note_readable(self, indices: Iterable[Any]) -> None:
        self._witnesses.extend(indices)
        self._has_outage_lasted = False

    def _may_be_outage(self, how: Substitution) -> bool:
        if self._has_outage_lasted or not (how.outage_seconds and (self._witnesses or how.witnesses)):
            return False
        return not holds_live_source(self._dataset)  # Reading another sample would lose a row.

    def _can_read_another(
        self, offset: int, everything: list[Any], how: Substitution, bad: Container[int], is_whole: bool
    ) -> bool:
        """Try the samples that were read well, and then two neighbours, in case the former have since been removed."""
        others = (each for each in how.candidates(everything, offset) if each != offset and each not in bad)
        probes = [(_NO_SAMPLE, one) for one in self._witnesses or how.witnesses]
        probes += [(each, everything[each]) for each in itertools.islice(others, outages.WITNESSES)]
        with self._rewinding():
            for number, one in probes:
                with self.suppressing():
                    self._read_one(number, one, None, is_whole)
                    return True
        return False

    def _read_one(
        self, offset: int, index: Any, on_sample: OnSample | None, is_whole: bool, first_read: Read | None = None
    ) -> Any:
        self._progress.begin(1)
        self._progress.cells[SAMPLE] = offset
        if first_read:
            sample = first_read(offset)
        else:
            with self._drawing():
                sample = self._get_items([index]) if is_whole else self._get_item(index)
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
                    samples = self._get_items(index)
        except Exception as error:
            if names_sample and not (self._must_propagate(error) or is_out_of_memory(error)):
                notices.name_sample(error, describe_batch(index))
            raise
        self._progress.begin(samples_in(index))
        return samples

    def _get_item(self, index: Any) -> Any:
        sample = self._dataset[index]
        return self._awaited(sample) if type(sample) is CoroutineType else sample

    def _get_items(self, indices: Any) -> Any:
        samples = self._dataset.__getitems__(indices)
        first = samples[0] if type(samples) is list and samples else samples
        return async_reads.awaited_samples(samples) if type(first) is CoroutineType and self._awaits else samples

    def _awaited(self, coroutine: Any) -> Any:
        return async_reads.awaited(coroutine) if self._awaits else coroutine

    @functools.cached_property
    def _awaits(self) -> bool:
        return not async_reads.awaits_by_itself(self._collate_fn)

    def _reads_whole(self, index: Any) -> bool:
        return self._batched and reads_whole_batches(self._dataset, index)

    def _must_propagate(self, error: Exception) -> bool:
        return isinstance(error, DrawOrderError) or (self._in_worker and is_out_of_memory(error))

    @contextlib.contextmanager
    def _rewinding(self) -> Iterator[None]:
        before = self.snapshot()
        try:
            yield
        finally:
            self.rewind(before)

    @contextlib.contextmanager
    def suppressing(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if self._must_propagate(error):
                raise


_NOTHING = contextlib.nullcontext()


def bad_sample(error: Exception, lead: str = "") -> BadSample:
    return BadSample(None, "error", f"{lead}{type(error).__name__}: {error}"[:_MAX_MESSAGE_LENGTH])
