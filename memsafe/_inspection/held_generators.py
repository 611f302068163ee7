"""The generators that a dataset or a collate function holds. They are part of a lane's state, like the global ones."""

import contextlib
import hashlib
import itertools
import operator
import random
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from memsafe._inspection import generators, randomness, reachable
from memsafe._inspection.generators import Access
from memsafe._inspection.passive import MISSING
from memsafe._inspection.reachable import Found, Slot

_MAX_WATCHED_OWNERS = 1024
_MAX_WATCHED_ITEMS = 64
_MAX_PROBED_OBJECTS = 500

Address = tuple[str, Any, bool]
"""A slot in any process: its owner's path, its key, and whether that is an attribute. With no key, its own path."""
HeldState = dict[str, Any]
"""By path: a generator's kind, its state and the addresses that hold it. Among changes, None for one that has gone."""


class Held(NamedTuple):
    path: str
    access: Access
    slots: list[Slot]
    addresses: tuple[Address, ...]


class Snapshot(NamedTuple):
    held: list[Held]
    states: list[Any]
    fillings: int


def merged(state: HeldState | None, changes: HeldState | None) -> HeldState | None:
    """The state after a batch, from what `HeldGenerators.changes` gave for it. Neither argument is changed."""
    if not changes:
        return state
    return {path: entry for path, entry in {**(state or {}), **changes}.items() if entry is not None}


def is_own_generator(value: Any) -> bool:
    kind = type(value)
    if not issubclass(kind, generators.KINDS) or issubclass(kind, random.SystemRandom) or randomness.is_global(value):
        return False
    return not issubclass(kind, torch.Generator) or value.device.type == "cpu"


class HeldGenerators:
    """Build it after `worker_init_fn`. It follows the dataset as that replaces generators or makes new ones."""

    def __init__(self, dataset: object, collate_fn: object = None) -> None:
        self._roots = {"dataset": dataset, "collate_fn": collate_fn}
        self._held: list[Held] = []
        self._reported: HeldState = {}
        self._fillings: list[_Vacancies] = []
        self._seeded_paths: set[str] = set()
        self._batches = 0
        self._walk()
        # Generators that start alike may be meant to stay alike, as for an image and its mask.
        first_paths: dict[str, str] = {}
        self._stream_names = {
            held.path: first_paths.setdefault(repr(held.access.read()), held.path) for held in self._held
        }

    def current(self) -> list[Held]:
        """Each generator once, with all the slots that hold it."""
        if self._watch.has_changed():
            filled = self._watch.filled()
            self._fillings += filled
            if filled or self._watch.is_rerouted():
                self._walk()
            else:
                self._group()
        return self._held

    def changes(self) -> HeldState | None:
        """Call it after each batch: what has moved since the last call, or since `restore`. At first, everything."""
        self._count_batch()
        if not self.current() and not self._reported:
            return None
        last, now = self._reported, self.state()
        self._reported = now
        changes = {path: entry for path, entry in now.items() if entry != last.get(path)}
        return changes | dict.fromkeys(last.keys() - now.keys()) or None

    def state(self) -> HeldState:
        return {held.path: (held.access.kind, held.access.read(), held.addresses) for held in self.current()}

    def forget(self) -> None:
        """Have the next `changes` give everything."""
        self._reported = {}

    def restore(self, state: HeldState | None) -> list[str]:
        """Generators that the dataset has yet to make are made here. Returns the paths that have no place in it."""
        self._reported = dict(state or {})
        if not state:
            return []
        by_path = {found.path: found for found in reversed(list(reachable.walk(self._roots)))}
        taken: dict[int, Any] = {}
        unplaced = []
        for path, (kind, generator_state, addresses) in state.items():
            slots = [_slot_at(by_path[owner], *rest) for owner, *rest in addresses if owner in by_path]
            present = (value for slot in slots if is_own_generator(value := slot.get()) and id(value) not in taken)
            generator = next((value for value in present if generators.access(value).kind == kind), None)
            if generator is None:
                generator = generators.create(kind)
            if generator is not None and sum(slot.get() is generator or slot.put(generator) for slot in slots):
                taken[id(generator)] = generator
                generators.access(generator).write(generator_state)
            else:
                unplaced.append(path)
        self._walk()
        return unplaced

    def seed_by_position(self, base_seed: int, position: int) -> None:
        """Before a batch that must be the same in any process."""
        current = self.current()
        self._seeded_paths = {held.path for held in current}
        for held in current:
            name = f"{base_seed} {position} {self._stream_names.get(held.path, held.path)}"
            held.access.seed(int.from_bytes(hashlib.sha256(name.encode()).digest()[:8], "little"))

    def missed_seeding(self) -> bool:
        """After such a batch: whether it made a generator on first use. If so, seed and make it again."""
        self._count_batch()
        return any(held.path not in self._seeded_paths for held in self.current())

    def snapshot(self) -> Snapshot:
        current = self.current()
        return Snapshot(current, [held.access.read() for held in current], len(self._fillings))

    def rewind(self, snapshot: Snapshot) -> None:
        """Put back the generators and their states, and take away those that were made on first use since."""
        current = self.current()
        for held, state in zip(snapshot.held, snapshot.states, strict=True):
            held.access.write(state)
            for slot in held.slots if current is not snapshot.held else ():
                slot.put(held.access.generator)
        if len(self._fillings) > snapshot.fillings:
            while len(self._fillings) > snapshot.fillings:
                self._fillings.pop().vacate()
            self._walk()

    @contextlib.contextmanager
    def preserved(self) -> Iterator[None]:
        """For loading in the caller's own process."""
        snapshot = self.snapshot()
        try:
            yield
        finally:
            self.rewind(snapshot)

    def _count_batch(self) -> None:
        """A walk at ever longer intervals finds what is made in a place that is not watched."""
        self._batches += 1
        if self._batches in (1, 16, 256) or self._batches % 4096 == 0:
            self.current()
            self._walk()

    def _walk(self) -> None:
        everything = list(reachable.walk(self._roots))
        places: dict[Any, Found] = {}
        for found in everything:
            if found.slot and is_own_generator(found.value):
                places.setdefault((id(found.slot.owner), found.slot.key), found)
        self._places = list(places.values())
        self._watch = _Watch(everything, self._places)
        self._group()

    def _group(self) -> None:
        known = {id(held.access.generator): held.access for held in self._held}
        groups: dict[int, list[Any]] = {}
        for found, generator in zip(self._places, self._watch.note_generators(), strict=True):
            if is_own_generator(generator):
                groups.setdefault(id(generator), [generator]).append(found)
        by_path: dict[str, Held] = {}
        for generator, *places in groups.values():
            path = places[0].path
            while path in by_path:  # Two classes can have one name.
                path += "'"
            access = known.get(id(generator)) or generators.access(generator)
            addresses = tuple(map(_address, places))
            by_path[path] = Held(path, access, [found.slot for found in places], addresses)
        self._held = list(by_path.values())


def _address(found: Any) -> Address:
    owner, key, is_item = found.slot
    if type(key) not in (str, int):  # Such as an enum, which a checkpoint cannot hold.
        return found.path, None, False
    return found.parent.path, key, not is_item or owner is not found.parent.value


def _slot_at(found: Any, key: Any, is_attribute: bool) -> Any:
    return found.slot if key is None else reachable.slot_in(found.value, key, is_attribute)


class _Vacancies(NamedTuple):
    """Where one `__dict__` or short container could be given a generator: in a new item, or in place of None."""

    owner: Any
    length: int
    unset: dict[Any, Any]
    """False counts too, as a flag may say that the generator has been made."""

    @classmethod
    def of(cls, owner: Any) -> "_Vacancies":
        items = owner.items() if isinstance(owner, dict) else enumerate(owner)
        return cls(owner, len(owner), {key: value for key, value in list(items) if value is None or value is False})

    def newcomers(self) -> dict[Any, Any]:
        owner = self.owner
        keys = itertools.islice(owner if isinstance(owner, dict) else range(len(owner)), self.length, None)
        values = {key: Slot(owner, key, True).get() for key in (*self.unset, *keys)}
        return {key: value for key, value in values.items() if value is not self.unset.get(key, MISSING)}

    def vacate(self) -> None:
        for key in reversed(self.newcomers()):
            if key in self.unset:
                self.owner[key] = self.unset[key]
            else:
                del self.owner[key]


class _Watch:
    """Tells in a few calls into C whether a walk would now find other generators."""

    def __init__(self, everything: list[Found], places: list[Found]) -> None:
        self._slots: list[Any] = [found.slot for found in places]
        self._routes: dict[int, Found] = {}
        for place in places:
            step = place.parent
            while step and id(step) not in self._routes:
                self._routes[id(step)], step = step, step.parent
        self._routes = {key: step for key, step in self._routes.items() if step.slot}
        owners: dict[int, Any] = {}
        for found in everything:
            value = found.value
            if type(value) in (dict, list):
                is_globals = found.slot is None and found.parent is not None
                owner = value if len(value) <= _MAX_WATCHED_ITEMS or is_globals else None
            else:
                owner = reachable.attributes_of(value)
            if owner is not None:
                owners[id(owner)] = owner
                if len(owners) == _MAX_WATCHED_OWNERS:
                    break
        self._vacancies = list(map(_Vacancies.of, owners.values()))

    def note_generators(self) -> list[Any]:
        """What is in the generators' slots. `has_changed` compares with this moment."""
        values = [slot.get() for slot in self._slots]
        expected: list[Any] = [(step.slot, step.value) for step in self._routes.values()]
        expected += zip(self._slots, values, strict=True)
        self._others = [(slot, value) for slot, value in expected if type(slot.owner) is not dict]
        in_dicts = [(*slot[:2], value) for slot, value in expected if type(slot.owner) is dict]
        for owner, _, unset in self._vacancies:
            in_dicts += ((owner, *item) for item in unset.items() if type(owner) is dict)
        self._dicts, self._keys, self._values = ([row[column] for row in in_dicts] for column in range(3))
        self._owners = [each.owner for each in self._vacancies]
        self._lengths = [each.length for each in self._vacancies]
        return values

    def has_changed(self) -> bool:
        if list(map(len, self._owners)) != self._lengths:
            return True
        if any(map(operator.is_not, map(dict.get, self._dicts, self._keys), self._values)):
            return True
        return bool(self._others) and any(slot.get() is not value for slot, value in self._others)

    def is_rerouted(self) -> bool:
        """Whether an object on the way to a generator has been replaced."""
        return any(step.slot and step.slot.get() is not step.value for step in self._routes.values())

    def filled(self) -> list[_Vacancies]:
        """Those that have been given a generator, or something that holds one."""
        filled, watched = [], []
        for vacancies in self._vacancies:
            owner, length, unset = vacancies
            if len(owner) == length and not unset:
                watched.append(vacancies)
                continue
            newcomers = vacancies.newcomers()
            if newcomers:
                roots = dict(zip(map(str, range(_MAX_WATCHED_ITEMS)), newcomers.values(), strict=False))
                if any(is_own_generator(found.value) for found in reachable.walk(roots, _MAX_PROBED_OBJECTS)):
                    filled.append(vacancies)
            if len(owner) <= max(length, _MAX_WATCHED_ITEMS):  # Past that, it is a cache.
                watched.append(_Vacancies.of(owner) if newcomers or len(owner) != length else vacancies)
        self._vacancies = watched
        return filled
