"""Find, save and restore the random generators that a dataset or a collate function holds.

Like the global generators, they are part of a lane's state. (A lane is one worker as the user asked for it, which any
process can run.) A dataset may replace a generator or create one on first use, so the set is checked after each batch.
"""

import contextlib
import hashlib
import itertools
import operator
import random
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from memsafe._inspection import generators, passive, randomness, reachable
from memsafe._inspection.generators import Access
from memsafe._inspection.passive import is_a
from memsafe._inspection.reachable import Found, Slot

_MAX_WATCHED_OWNERS = 1024
_MAX_WATCHED_ITEMS = 64
_MAX_PROBED_OBJECTS = 500
_device_of = vars(torch.Generator)["device"].__get__

Address = tuple[str, Any, bool]
"""Names a slot in any process: the owner's path, the key, and whether the key is an attribute's name.

If the key is None, the path is that of the slot itself.
"""
GeneratorStates = dict[str, Any]
"""Maps each generator's path to its kind, its state and its addresses. In a set of changes, None means it has gone."""


class Held(NamedTuple):
    path: str
    access: Access
    slots: list[Slot]
    addresses: tuple[Address, ...]


class Snapshot(NamedTuple):
    held: list[Held]
    states: list[Any]
    additions: int


def merged(state: GeneratorStates | None, changes: GeneratorStates | None) -> GeneratorStates | None:
    """Return a new state with the result of `DatasetGenerators.changes` applied."""
    if not changes:
        return state
    return {path: entry for path, entry in {**(state or {}), **changes}.items() if entry is not None}


def is_own_generator(value: Any) -> bool:
    """Return whether a value is a generator on the CPU that has a state and is not one of the global ones."""
    kind = type(value)
    if not issubclass(kind, generators.KINDS) or issubclass(kind, random.SystemRandom) or randomness.is_global(value):
        return False
    return not issubclass(kind, torch.Generator) or _device_of(value).type == "cpu"


class DatasetGenerators:
    """Tracks a dataset's generators as it replaces them or makes new ones. Create it after `worker_init_fn`."""

    def __init__(self, dataset: object, collate_fn: object = None) -> None:
        self._roots = {"dataset": dataset, "collate_fn": collate_fn}
        self._held: list[Held] = []
        self._reported: GeneratorStates = {}
        self._additions: list[_EmptyPlaces] = []
        self._seeded_paths: set[str] = set()
        self._batches = 0
        self._walk()
        # Generators that start alike may be meant to stay alike, as for an image and its mask.
        first_paths: dict[str, str] = {}
        self._stream_names = {
            held.path: first_paths.setdefault(repr(held.access.read()), held.path) for held in self._held
        }

    @property
    def count(self) -> int:
        return len(self._held)

    def current(self) -> list[Held]:
        """Return each generator once, with all the slots that hold it."""
        if self._detector.has_changed():
            given = self._detector.given_generators()
            self._additions += given
            if given or self._detector.has_replaced_ancestor():
                self._walk()
            else:
                self._group()
        return self._held

    def changes(self) -> GeneratorStates | None:
        """Return the entries that have changed since the last call. Call this after each batch."""
        self._count_batch()
        if not self.current() and not self._reported:
            return None
        last, now = self._reported, self.state()
        self._reported = now
        changes = {path: entry for path, entry in now.items() if entry != last.get(path)}
        return changes | dict.fromkeys(last.keys() - now.keys()) or None

    def state(self) -> GeneratorStates:
        return {held.path: (held.access.kind, held.access.read(), held.addresses) for held in self.current()}

    def report_against(self, known: GeneratorStates | None) -> None:
        """Make the next call of `changes` return all that differs from `known`."""
        self._reported = known or {}

    def restore(self, state: GeneratorStates | None) -> list[str]:
        """Load a state, creating any generator that the dataset has yet to make. Return the paths that do not fit."""
        if not state:
            return []
        current = self.current()
        if {held.path: (held.access.kind, held.addresses) for held in current} == {
            path: (kind, addresses) for path, (kind, _, addresses) in state.items()
        }:  # The usual case needs no walk.
            for held in current:
                held.access.write(state[held.path][1])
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
        self.current()  # This records the new generators, so that `rewind` can remove them.
        self._walk()
        return unplaced

    def seed_by_position(self, base_seed: int, position: int) -> None:
        """Seed each generator from a batch's position and its own path, so that any process makes the same batch."""
        current = self.current()
        self._seeded_paths = {held.path for held in current}
        for held in current:
            name = f"{base_seed} {position} {self._stream_names.get(held.path, held.path)}"
            held.access.seed(int.from_bytes(hashlib.sha256(name.encode()).digest()[:8], "little"))

    def made_unseeded_generator(self) -> bool:
        """Return whether the batch created a generator after `seed_by_position`. It must then be made again."""
        self._count_batch()
        return any(held.path not in self._seeded_paths for held in self.current())

    def snapshot(self) -> Snapshot:
        current = self.current()
        return Snapshot(current, [held.access.read() for held in current], len(self._additions))

    def rewind(self, snapshot: Snapshot) -> None:
        """Restore the generators and their states, and remove those that have been created since the snapshot."""
        current = self.current()
        for held, state in zip(snapshot.held, snapshot.states, strict=True):
            held.access.write(state)
            for slot in held.slots if current is not snapshot.held else ():
                slot.put(held.access.generator)
        if len(self._additions) > snapshot.additions:
            while len(self._additions) > snapshot.additions:
                self._additions.pop().undo()
            self._walk()

    @contextlib.contextmanager
    def preserved(self) -> Iterator[None]:
        """Rewind the generators when the block ends. This is for loading in the caller's own process."""
        snapshot = self.snapshot()
        try:
            yield
        finally:
            self.rewind(snapshot)

    def _count_batch(self) -> None:
        """Walk again at growing intervals, to find generators that were stored where the detector does not look."""
        self._batches += 1
        if self._batches in (1, 16, 256) or self._batches % 4096 == 0:
            self.current()
            self._walk()

    def _walk(self) -> None:
        everything = list(reachable.walk(self._roots))
        places: dict[Any, Found] = {}
        for found in everything:
            if found.slot and is_own_generator(found.value):
                owner, key, _ = found.slot
                places.setdefault((id(owner), key if passive.is_atom(key) else (id(key),)), found)
        self._places = list(places.values())
        self._detector = _ChangeDetector(everything, self._places)
        self._group()

    def _group(self) -> None:
        known = {id(held.access.generator): held.access for held in self._held}
        groups: dict[int, list[Any]] = {}
        for found, generator in zip(self._places, self._detector.note_generators(), strict=True):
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
    if type(key) is not str and type(key) is not int:  # Such as an enum, which a checkpoint cannot hold.
        return found.path, None, False
    return found.parent.path, key, not is_item or owner is not found.parent.value


def _slot_at(found: Any, key: Any, is_attribute: bool) -> Any:
    return found.slot if key is None else reachable.slot_in(found.value, key, is_attribute)


class _EmptyPlaces(NamedTuple):
    """The places in one `__dict__` or short container that could be given a generator: new items, and unset ones."""

    owner: Any
    length: int
    unset: list[tuple[Any, Any]]
    """The items that are None or False. False counts, since a flag may record that the generator has been made."""

    @classmethod
    def of(cls, owner: Any) -> "_EmptyPlaces":
        items = list(passive.items(owner))
        return cls(owner, len(items), [(key, value) for key, value in items if value is None or value is False])

    def new_items(self) -> list[tuple[Any, Any]]:
        """Return the keys and values that have been set or added since `of`."""
        now = ((key, Slot(self.owner, key, True).get(), before) for key, before in self.unset)
        added = list(itertools.islice(passive.items(self.owner), self.length, None))
        return [(key, value) for key, value, before in now if value is not before] + added

    def undo(self) -> None:
        """Remove the items that have been added, and unset the others again."""
        base = OrderedDict if is_a(self.owner, OrderedDict) else passive.container_base(self.owner)
        for key, _ in reversed(list(itertools.islice(passive.items(self.owner), self.length, None))):
            base.__delitem__(self.owner, key)
        for key, before in self.unset:
            Slot(self.owner, key, True).put(before)


class _ChangeDetector:
    """Tells whether a walk would now find other generators. It runs after every batch, so its loops run in C."""

    def __init__(self, everything: list[Found], places: list[Found]) -> None:
        self._slots: list[Any] = [found.slot for found in places]
        ancestors: dict[int, Found] = {}
        for place in places:
            step = place.parent
            while step and id(step) not in ancestors:
                ancestors[id(step)], step = step, step.parent
        self._ancestors = [(step.slot, step.value) for step in ancestors.values() if step.slot]
        owners: dict[int, Any] = {}
        for found in everything:
            value = found.value
            if type(value) is dict or type(value) is list:
                is_globals = found.slot is None and found.parent is not None
                owner = value if len(value) <= _MAX_WATCHED_ITEMS or is_globals else None
            else:
                owner = reachable.attributes_of(value)
            if owner is not None:
                owners[id(owner)] = owner
                if len(owners) == _MAX_WATCHED_OWNERS:
                    break
        self._empty_places = list(map(_EmptyPlaces.of, owners.values()))

    def note_generators(self) -> list[Any]:
        """Return what the generators' slots hold now. `has_changed` compares with this moment."""
        values = [slot.get() for slot in self._slots]
        expected = [*self._ancestors, *zip(self._slots, values, strict=True)]
        dicts = [each for each in self._empty_places if is_a(each.owner, dict)]
        lists = [each for each in self._empty_places if not is_a(each.owner, dict)]
        expected += ((Slot(each.owner, key, True), value) for each in dicts for key, value in each.unset)
        self._others = [(slot, value) for slot, value in expected if not _is_plain_item(slot)]
        in_dicts = [(*slot[:2], value) for slot, value in expected if _is_plain_item(slot)]
        self._dicts, self._keys, self._values = ([row[column] for row in in_dicts] for column in range(3))
        self._dict_owners, self._list_owners = [each.owner for each in dicts], [each.owner for each in lists]
        self._lengths = [each.length for each in dicts + lists]
        return values

    def has_changed(self) -> bool:
        if [*map(dict.__len__, self._dict_owners), *map(len, self._list_owners)] != self._lengths:
            return True
        if any(map(operator.is_not, map(dict.get, self._dicts, self._keys), self._values)):
            return True
        return bool(self._others) and any(slot.get() is not value for slot, value in self._others)

    def has_replaced_ancestor(self) -> bool:
        """Return whether an object on the path to a generator has been replaced."""
        return any(slot.get() is not value for slot, value in self._ancestors)

    def given_generators(self) -> list[_EmptyPlaces]:
        """Return the places that have been given a generator, or an object that holds one, since the last call."""
        given, watched = [], []
        for places in self._empty_places:
            length = passive.container_base(places.owner).__len__(places.owner)
            if length == places.length and not places.unset:
                watched.append(places)
                continue
            if new_items := places.new_items():
                roots = {str(number): value for number, (_, value) in enumerate(new_items[:_MAX_WATCHED_ITEMS])}
                if any(is_own_generator(found.value) for found in reachable.walk(roots, _MAX_PROBED_OBJECTS)):
                    given.append(places)
            if length <= max(places.length, _MAX_WATCHED_ITEMS):  # A container that grows longer is a cache.
                watched.append(_EmptyPlaces.of(places.owner) if new_items or length != places.length else places)
        self._empty_places = watched
        return given


def _is_plain_item(slot: Slot) -> bool:
    """Return whether `dict.get` can read a slot without calling a `__hash__` of the user's."""
    return slot.is_item and is_a(slot.owner, dict) and passive.is_atom(slot.key)
