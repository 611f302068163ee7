import collections
import functools
import re
import types

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, Subset

from memsafe._inspection.growth import Growth

ITEMS, ITEM_BYTES = 200, 50_000
MODULE_CACHE = {}


def blob(index):
    return index.to_bytes(4, "little") * (ITEM_BYTES // 4)


class Caching:
    def __init__(self, cache, add):
        self.cache, self.add = cache, add
        self.files, self.table = [f"{number}.jpg" for number in range(1000)], np.zeros(4_000_000)
        self.log = []

    def __len__(self):
        return ITEMS

    def __getitem__(self, index):
        self.log.append(index)
        self.add(self.cache, index)


def grown(dataset):
    growth = Growth(dataset)
    for index in range(len(dataset)):
        dataset[index]
    return growth.describe()


def assert_names(text, name, items=ITEMS):
    match = re.fullmatch(r"(.*): ([\d,]+) items, \+([\d.]+) MiB", text)
    assert match and match[1].endswith(name) and match[2] == f"{items:,}", text
    assert float(match[3]) * 2**20 == pytest.approx(items * ITEM_BYTES, rel=0.1)


def record(index):
    return types.SimpleNamespace(sample={"image": np.zeros(ITEM_BYTES, np.uint8), "label": index})


CACHES = {
    "dict": (dict, lambda cache, index: cache.update({index: (torch.zeros(ITEM_BYTES // 4), index)})),
    "ordered": (collections.OrderedDict, lambda cache, index: cache.update({index: record(index)})),
    "list": (list, lambda cache, index: cache.append([blob(index)])),
    "list of None": (lambda: [None] * ITEMS, lambda cache, index: cache.__setitem__(index, blob(index))),
    "set": (set, lambda cache, index: cache.add(blob(index))),
    "deque": (collections.deque, lambda cache, index: cache.append(blob(index))),
    "cache": (lambda: functools.cache(blob), lambda cache, index: cache(index)),
    "lru_cache": (lambda: functools.lru_cache(999)(blob), lambda cache, index: cache(index)),
}


@pytest.mark.parametrize(("make", "add"), CACHES.values(), ids=CACHES)
def test_a_growing_collection_is_named_with_its_size(make, add):
    assert_names(grown(Subset(Caching(make(), add), range(ITEMS))), "dataset.dataset.cache")


def remember(_, index):
    MODULE_CACHE[index] = blob(index)


def test_a_cache_in_a_module_on_a_class_or_on_a_method_is_named():
    class OnClass(Caching):
        kept = []  # noqa: RUF012

        def __getitem__(self, index):
            self.kept.append(blob(index))

    class OnMethod(Caching):
        @functools.cache  # noqa: B019
        def __getitem__(self, index):
            return blob(index)

    assert_names(grown(Caching(None, remember)), "test_growth.MODULE_CACHE")
    MODULE_CACHE.clear()
    assert_names(grown(OnClass(None, None)), ".kept")
    assert_names(grown(OnMethod(None, None)), ".__getitem__")


def test_a_cache_that_is_made_on_first_use_is_named():
    dataset = Caching(None, lambda _, index: vars(dataset).setdefault("later", {}).update({index: blob(index)}))
    assert_names(grown(dataset), "dataset.later")


def test_the_caches_of_many_parts_are_added_up():
    parts = [Subset(Caching({}, CACHES["dict"][1]), range(5)) for _ in range(100)]
    assert_names(grown(ConcatDataset(parts)), "dataset.datasets[*].dataset.cache", items=500)


def test_a_growing_buffer_is_named():
    text = grown(Caching(bytearray(), lambda cache, index: cache.extend(blob(index))))
    assert text == "dataset.cache: +9.54 MiB"


def test_what_was_large_from_the_start_is_not_named():
    assert grown(Caching({index: blob(index) for index in range(ITEMS)}, lambda *_: None)) == ""
