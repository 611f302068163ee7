"""Notice a draw that no hook reported, by comparing the generators' states around the draws that were reported."""

from typing import Any

from memsafe._inspection import generators


class DrawOrderError(Exception):
    """Concurrent samples cannot keep this dataset's draws in order. The current batch must be made again serially."""


class GeneratorWatch:
    """Remembers the state that each generator should have. Only the thread that has the turn may use it.

    A reported draw may change only its own generator, and only between `begin_draw` and `end_draw`. NumPy generators
    that share a bit generator count as one.
    """

    def __init__(self) -> None:
        self._by_source: dict[int, list[tuple[str, generators.Access]]] = {}
        self._expected: dict[int, object] = {}
        self._drawing: list[int] = []
        self.moved = ""
        """The name of the first generator whose state changed without a report."""

    @property
    def is_on(self) -> bool:
        return bool(self._expected)

    def __contains__(self, generator: object) -> bool:
        return any(access.generator is generator for _, access in self._by_source.get(_key(generator), ()))

    def add(self, name: str, generator: Any) -> None:
        self._by_source.setdefault(_key(generator), []).append((name, generators.access(generator)))

    def start(self) -> None:
        """Take the present states as the expected ones."""
        self._expected = {key: self._state(key) for key in self._by_source}

    def stop(self) -> None:
        self._expected = {}

    def compare(self) -> None:
        """Set `moved` if any generator differs from its expected state."""
        for key in self._expected:
            self._compare(key)

    def begin_draw(self, generator: Any) -> None:
        self._drawing.append(key := _key(generator))
        if key in self._expected and self._drawing.count(key) == 1:
            self._compare(key)

    def end_draw(self) -> None:
        if (key := self._drawing[-1]) in self._expected and self._drawing.count(key) == 1:
            self._expected[key] = self._state(key)
        self._drawing.pop()

    def _compare(self, key: int) -> None:
        if self._state(key) != self._expected[key]:
            self.moved = self.moved or self._by_source[key][0][0]

    def _state(self, key: int) -> object:
        # The key is part of the state, because `np.random.set_bit_generator` exchanges a bit generator.
        return [(access.read(), _key(access.generator)) for _, access in self._by_source[key]]


def _key(generator: Any) -> int:
    return id(generators.source_of(generator))
