"""The part of `on_error="replace"` that runs in the loop's process."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from torch.utils.data import DataLoader

from memsafe._checkpoint.checkpoint import length_of
from memsafe._core.model import BadSample
from memsafe._lanes import outages
from memsafe._lanes.gather import as_list
from memsafe._lanes.jobs import describe_index
from memsafe._lanes.substitutes import Substitution, index_key
from memsafe._loader.options import Options
from memsafe._loader.state import LoaderState
from memsafe._sampling import indices
from memsafe._sampling.epoch import Epoch
from memsafe._sampling.neighbours import RememberingIterator

_LEAST_CAP, _CAP_SHARE, _GREATEST_CAP = 100, 0.01, 10_000


class Replacer:
    """Gives each batch its candidate substitutes, and enforces `max_bad_samples`."""

    def __init__(self, loader: DataLoader[Any], options: Options, state: LoaderState, window: int) -> None:
        self._batched, self._reporter, self._window = loader.batch_sampler is not None, state.reporter, window
        self._state, self._readable = state, list[Any]()
        given_seconds = options.outage_timeout
        self._outage_seconds = outages.DEFAULT_TIMEOUT_SECONDS if given_seconds is None else float(given_seconds)
        self._cap = options.max_bad_samples
        if self._cap is None:
            self._cap = min(_GREATEST_CAP, max(_LEAST_CAP, int(_CAP_SHARE * (length_of(loader.dataset) or 0))))
        self._later: dict[int, tuple[Any, ...]] = {}

    def watch(self, index_batches: Iterator[Any]) -> Iterator[Any]:
        self._sampler, self._later = RememberingIterator(index_batches, self._batched, self._window), {}
        return self._sampler

    def substitution(self, epoch: Epoch, position: int, index: Any) -> Substitution:
        neighbours, known_bad = self._sampler.before(position) + self._later.get(position, ()), {}
        # A sample that merely raised is retried each epoch, since that is cheap and its file may have been repaired.
        if known := self._reporter.fatal_samples:
            keys = map(index_key, [*(index if self._batched else [index]), *neighbours])
            known_bad = {offset: known[key] for offset, key in enumerate(keys) if key in known}
        witnesses = tuple(self._state.readable_indices)
        return Substitution(epoch.base_seed + epoch.round, neighbours, known_bad, self._outage_seconds, witnesses)

    def add_later_indices(self, position: int) -> bool:
        """Add later indices as candidates for a batch that found no substitute.

        Return False if that has already been tried, or if the sampler has no more.
        """
        if position in self._later:
            return False
        self._later[position] = self._sampler.after(position)
        return bool(self._later[position])

    def record(self, index: Any, samples: Sequence[BadSample]) -> Exception | None:
        """Record a batch and its replaced samples. Return an error if there are now more than `max_bad_samples`.

        `index` is None for a batch that failed.
        """
        reporter = self._reporter
        new = reporter.record_bad_samples(samples) if samples else ()
        if len(self._readable) < outages.WITNESSES and index is not None:
            own = as_list(index) if self._batched else [index]
            good = (one for one in own if index_key(one) not in reporter.bad_samples)
            self._readable += indices.detached(list(itertools.islice(good, outages.WITNESSES - len(self._readable))))
            self._state.readable_indices = self._readable or self._state.readable_indices
        if not new or len(reporter.bad_samples) <= (self._cap or 0):
            return None
        return RuntimeError(
            f"{len(reporter.bad_samples):,} samples are bad, which is more than max_bad_samples={self._cap}. Check the "
            f"data, or raise max_bad_samples. `stats().bad_samples` lists them. The last was "
            f"{describe_index(new[-1].index)}: {new[-1].message}"
        )
