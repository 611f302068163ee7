"""Notices a generator that moves with no hook having seen it."""

from typing import Any

from memsafe._inspection import generators


class DrawOrderError(Exception):
    """Concurrent samples cannot keep this dataset's draws in order. The batch in hand must be made again in series."""


class GeneratorWatch:
    """Only the thread that has the turn may use it. A seen draw excuses its own generator, and only while it lasts."""

    def __init__(self) -> None:
        self._generators: dict[int, tuple[str, generators.Access]] = {}
        self._expected: dict[int, object] = {}
        self._drawing: list[int] = []
        self.moved = ""

    @property
    def is_on(self) -> bool:
        return bool(self._expected)

    def __contains__(self, generator: object) -> bool:
        return id(generator) in self._generators

    def add(self, name: str, generator: Any) -> None:
        self._generators[id(generator)] = name, generators.access(generator)

    def start(self) -> None:
        self._expected = {key: self._state(key) for key in self._generators}

    def stop(self) -> None:
        self._expected = {}

    def compare(self) -> None:
        for key in self._expected:
            self._compare(key)

    def begin_draw(self, generator: Any) -> None:
        self._drawing.append(key := id(generator))
        if key in self._expected and self._drawing.count(key) == 1:
            self._compare(key)

    def end_draw(self) -> None:
        if (key := self._drawing[-1]) in self._expected and self._drawing.count(key) == 1:
            self._expected[key] = self._state(key)
        self._drawing.pop()

    def _compare(self, key: int) -> None:
        if self._state(key) != self._expected[key]:
            self.moved = self.moved or self._generators[key][0]

    def _state(self, key: int) -> object:
        access = self._generators[key][1]
        return access.read(), getattr(access.generator, "_bit_generator", None)  # NumPy's can be exchanged.
