"""Nothing that looks at a dataset or a batch runs the user's code, however the user's classes are written."""

import collections
import collections.abc
import enum
import io
import pathlib
import random
import sys
import types
import weakref

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader as Stock
from torch.utils.data import DistributedSampler, IterableDataset

from memsafe._inspection import dataset_contents, reachable
from memsafe._inspection.audits import BatchAudit, LoaderAudit
from memsafe._inspection.dataset_generators import DatasetGenerators
from memsafe._inspection.digests import digest
from memsafe._inspection.growth import Growth
from memsafe._inspection.leaves import data_bytes
from memsafe._inspection.stale_attributes import AttributeRecord
from memsafe._integrations import hugging_face_streams
from tests.oracle import assert_same

CALLS = []
METHODS = """__getattribute__ __eq__ __ne__ __hash__ __repr__ __str__ __format__ __len__ __bool__ __iter__ __reversed__
    __getitem__ __contains__ __sizeof__ __reduce_ex__ __fspath__ __index__ __int__ __array__ __array_finalize__
    keys values items get""".split()  # noqa: SIM905


def logging(base, name):
    def method(self, *arguments, **options):
        CALLS.append(f"{name} from {sys._getframe(1).f_code.co_filename}:{sys._getframe(1).f_lineno}")
        if name == "__hash__":
            return id(self) if base.__hash__ is None else base.__hash__(self)
        if not hasattr(base, name):
            raise AttributeError(name)
        return getattr(base, name)(self, *arguments, **options)

    return method


Meta = type("Meta", (type,), {name: logging(type, name) for name in ("__getattribute__", "__eq__", "__hash__")})


def hostile(base=object, metaclass=Meta, **members):
    """Return a subclass that logs every call of a special method, and every look at its attributes or its class."""
    members |= {name: logging(base, name) for name in METHODS if hasattr(base, name) or base is object}
    members |= {name: property(logging(object, f"the property {name}")) for name in ("__class__", "__dict__", "lazy")}
    members["__getattr__"] = logging(object, "__getattr__")
    return metaclass("Hostile", (base,), members | {"__module__": __name__})


class Key(enum.Enum):
    ONE, TWO = 1, 2
    __repr__, __hash__, __eq__ = (logging(enum.Enum, name) for name in ("__repr__", "__hash__", "__eq__"))


class Slotted:
    __slots__ = ("rng",)


class Subclass(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        CALLS.append(func)
        return super().__torch_function__(func, types, args, kwargs)

    numpy, numel, detach = (logging(torch.Tensor, name) for name in ("numpy", "numel", "detach"))
    __getattribute__ = logging(torch.Tensor, "__getattribute__")


class Wrapper(torch.Tensor):
    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        CALLS.append(func)


def holding(thing):
    thing.rng, thing.unset, thing.count = random.Random(0), None, 1
    return thing


def hidden_slot():
    Slotted.rng.__set__(thing := hostile(Slotted, rng=property(logging(object, "rng")))(), random.Random(0))
    return thing


def own_attributes():
    thing = types.new_class("Plain")()
    thing.__dict__ = hostile(dict)(rng=random.Random(0), unset=None)
    return thing


def with_closure():
    thing = hostile()()
    return lambda default=thing: (thing, Key)


def image():
    thing = hostile(pytest.importorskip("PIL.Image").Image)()
    thing._mode, thing._size = "RGB", (4, 4)
    return thing


OBJECTS = {
    "object": lambda: holding(hostile()()),
    "callable": lambda: holding(hostile(__call__=logging(object, "__call__"))()),
    "class": hostile,
    "hidden slot": hidden_slot,
    "a subclass of dict as __dict__": own_attributes,
    "dict": lambda: holding(hostile(dict)(a=[1], b=None)),
    "OrderedDict": lambda: hostile(collections.OrderedDict)(a=[1]),
    "defaultdict": lambda: hostile(collections.defaultdict)(list, a=[1]),
    "list": lambda: holding(hostile(list)([[1], None] * 20)),
    "tuple": lambda: hostile(tuple)([[1], random.Random(0)]),
    "set": lambda: hostile(set)([hostile()()]),
    "deque": lambda: hostile(collections.deque)([[1]]),
    "Mapping": lambda: holding(hostile(collections.abc.Mapping, type(collections.abc.Mapping))()),
    "UserDict": lambda: hostile(collections.UserDict, type(collections.UserDict))(a=[1]),
    "text": lambda: [hostile(str)("a"), hostile(bytes)(b"a"), hostile(bytearray)(b"a")],
    "numbers": lambda: [hostile(int)(1), hostile(float)(1)],
    "keys": lambda: {
        Key.ONE: random.Random(0),
        Key.TWO: None,
        (Key.ONE, 1): [],
        hostile()(): [],
        hostile(str)("a"): [],
    },
    "member of an enum": lambda: Key.ONE,
    "path": lambda: hostile(pathlib.PurePosixPath)("a"),
    "file": lambda: [hostile(io.BytesIO)(), hostile(io.RawIOBase, type(io.RawIOBase))()],
    "module": lambda: hostile(types.ModuleType)("lazy"),
    "weak proxy": lambda: (thing := hostile()(), weakref.proxy(thing)),
    "in standard containers": lambda: [types.SimpleNamespace(a=hostile()()), collections.deque([hostile()()])],
    "closure": with_closure,
    "array": lambda: np.ones(3).view(hostile(np.ndarray)),
    "array of objects": lambda: np.fromiter([hostile()()], object),
    "tensor": lambda: torch.ones(3).as_subclass(Subclass),
    "wrapper tensor": lambda: torch.Tensor._make_wrapper_subclass(Wrapper, (3,), dispatch_sizes_strides_policy="sizes"),
    "Random": lambda: hostile(random.Random)(0),
    "torch generator": lambda: hostile(torch.Generator, type(torch.Generator))(),
    "NumPy generator": lambda: hostile(np.random.Generator)(np.random.PCG64(0)),
    "RandomState": lambda: hostile(np.random.RandomState)(0),
    "image": image,
}


@pytest.mark.parametrize("make", OBJECTS.values(), ids=OBJECTS)
@pytest.mark.parametrize("is_root", [False, True])
def test_no_code_of_the_users_runs(make, is_root):
    thing, later = make(), [make() for _ in range(3)]
    holder = types.SimpleNamespace(thing=thing, many=[thing] * 100, cache={}, unset=None)
    dataset = thing if is_root else holder
    CALLS.clear()
    list(reachable.walk({"dataset": dataset}))
    held, growth, fingerprint = DatasetGenerators(dataset), Growth(dataset), AttributeRecord(dataset)
    audit, snapshot = BatchAudit(dataset, None, held), dataset_contents.DatasetSnapshot(dataset)
    held.changes()
    holder.unset = holder.thing = later[0]
    holder.cache.update(enumerate(later[1:]))
    held.changes(), growth.describe(), fingerprint.changed_path(dataset), audit.evidence([thing], 0)
    held.rewind(held.snapshot())
    snapshot.is_current(), snapshot.restore()
    dataset_contents.holds_live_source(dataset), dataset_contents.holds_writable_shared_memory(dataset)
    hugging_face_streams.find(dataset)
    digest(dataset), data_bytes([thing]), data_bytes(dataset, in_objects=True)
    assert CALLS[:5] == []


def test_generators_are_found_in_hostile_objects():
    names = "object", "hidden slot", "a subclass of dict as __dict__", "keys"
    paths = DatasetGenerators([OBJECTS[name]() for name in names]).state()
    assert set(paths) == {"dataset[0].rng", "dataset[1].rng", "dataset[2].rng", "dataset[3][<Key.ONE: 1>]"}


def test_the_paths_of_a_long_chain_take_little_memory():
    chain = None
    for _ in range(10_000):
        chain = types.SimpleNamespace(next_frame=chain)
    paths = [found.path for found in reachable.walk({"dataset": chain})]
    assert "dataset" + ".next_frame" * 1000 in paths and sum(map(len, paths)) < 10**7


@pytest.mark.parametrize(("batches", "is_reported"), [(3, False), (4, True)])
def test_the_audit_counts_a_samplers_batches_without_asking_it(batches, is_reported):
    loader = Stock(range(20), 3, sampler=hostile(DistributedSampler)(range(20), 2, 0))
    CALLS.clear()
    assert bool(LoaderAudit().forgotten_set_epoch(loader, batches, finished=False)) == is_reported
    assert not CALLS


class Reusing(IterableDataset):
    """Its scratch tensor grows with the rows, and its images are decoded only by `shrink`."""

    def __init__(self):
        self.scratch = torch.zeros(1)

    def __iter__(self):
        images = pytest.importorskip("PIL.Image")
        for length in range(1, 9):
            images.new("RGB", (256, 256)).save(file := io.BytesIO(), "JPEG")
            yield torch.arange(length * 100.0, out=self.scratch.resize_(0)).sum(), images.open(file)


def shrink(rows):
    return [(total, image.draft("RGB", (32, 32)), image.size) for total, image in rows]


@pytest.mark.parametrize("workers", [0, 1])
def test_looking_at_a_stream_changes_neither_its_tensors_nor_its_images(workers):
    pytest.importorskip("PIL.Image")
    assert_same(lambda loader_class: iter(loader_class(Reusing(), 4, num_workers=workers, collate_fn=shrink)))
