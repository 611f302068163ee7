"""Which memory a batch's tensors share, with each other and with the dataset, is as in stock."""

import random
import sys

import pytest
import torch

from memsafe import SafeDataLoader
from memsafe._transport.packing import Packer, unpack
from tests.datasets import Rows
from tests.oracle import MIB, assert_same, needs_fork
from tests.scripts import run_script
from tests.warm import TORCH


class Picture(torch.Tensor):
    pass


def random_views(seed):
    rng = random.Random(seed)
    side = rng.choice([8, 40, 120])
    whole = torch.arange(side * side, dtype=torch.int32).reshape(side, side)

    def view():
        rows, columns = (slice(*sorted(rng.sample(range(side + 1), 2)), rng.choice([1, 1, 3])) for _ in range(2))
        part = whole.view(rng.choice([torch.int32, torch.int32, torch.uint8, torch.int16]))[rows, columns]
        return rng.choice([part, part, part.T, part[0], part[0, 0].expand(3), part.as_subclass(Picture)])

    return [view() for _ in range(rng.randint(2, 5))] + [whole.untyped_storage()] * (rng.random() < 0.1)


def test_views_of_one_storage_stay_views_of_one_storage():
    def program(loader_class):
        for batch in loader_class(Rows(60, random_views), None, collate_fn=list, num_workers=1):
            tensors = [each for each in batch if isinstance(each, torch.Tensor)]
            yield tensors, len({tensor.untyped_storage().data_ptr() for tensor in tensors})
            for number, tensor in enumerate(tensors):
                tensor.fill_(number)
                yield tensors

    assert_same(program)


def delivered(batch):
    """Returns the batch as it would arrive, and its size."""
    packer = Packer()
    packed = packer.pack(batch)
    batch = unpack(packed, lambda *_: None, packer.view, packer.shared)
    packer.forget([*packer.buffers])
    return batch, packed.size_bytes


def test_views_with_wide_gaps_bring_the_gaps_only_if_they_overlap():
    table = torch.rand(500, 500)
    columns, size_bytes = delivered([table[:, 0], table[:, 7]])
    assert torch.equal(columns[1], table[:, 7]) and size_bytes < 5000
    (column, row), _ = delivered([table[:, 3], table[9]])
    column[9] = -1
    assert row[3] == -1


def picture(table, index):
    sample = table[index].as_subclass(Picture)
    sample.canvas, sample.mask = index, table[index, :4]
    return sample


def test_a_subclass_keeps_its_attributes_and_costs_only_its_rows():
    table = torch.rand(100, 10_000)
    rows = [picture(table, index) for index in (90, 3, 41)]

    def program(loader_class):
        for batch in loader_class(rows, 2, collate_fn=list, num_workers=1):
            yield batch, [vars(each) for each in batch]

    assert_same(program)
    assert delivered(rows)[1] < 1.1 * 3 * table[0].nbytes


def test_a_subclass_that_cannot_be_imported_costs_only_its_rows():
    class Local(torch.Tensor):
        pass

    table = torch.rand(100, 10_000)
    row, size_bytes = delivered(table[5].as_subclass(Local))
    assert type(row) is Local and torch.equal(row, table[5]) and size_bytes < 1.1 * row.nbytes


@pytest.mark.parametrize("strategy", sorted(torch.multiprocessing.get_all_sharing_strategies()))
def test_writes_reach_a_shared_table_though_the_worker_has_been_killed(tmp_path, strategy):
    """A script, since the `file_system` strategy leaves torch's manager running."""
    source = """
        import multiprocessing, sys, warnings, torch, memsafe

        if __name__ == "__main__":
            warnings.simplefilter("ignore", memsafe.MemsafeWarning)
            torch.multiprocessing.set_sharing_strategy(sys.argv[1])
            table = torch.zeros(12, 3).share_memory_()
            for step, row in enumerate(memsafe.DataLoader(table, None, num_workers=1, prefetch_factor=4)):
                row += step
                if step == 3:
                    [worker] = multiprocessing.active_children()
                    worker.kill()
                    worker.join()
            print(table[:, 0].tolist() == [*range(12)])
    """
    assert run_script(tmp_path, source, strategy, imported=TORCH)[0] == "True\n"


def test_writes_reach_a_shared_table_under_every_start_method(start_method):
    def program(loader_class):
        table = torch.zeros(6, 3).share_memory_()
        for rows in loader_class(table, 2, collate_fn=list, num_workers=1, multiprocessing_context=start_method):
            rows[1] += 1
            yield rows[0].is_shared(), rows[1].storage_offset()
        yield table

    assert_same(program)


def test_a_shared_storage_is_no_part_of_a_batchs_size():
    table = torch.zeros(4 * MIB, dtype=torch.uint8).share_memory_()
    batch, size_bytes = delivered({"table": table, "row": table[:9].as_subclass(Picture), "own": torch.ones(2)})
    assert size_bytes < 1000 and batch["table"].data_ptr() == batch["row"].data_ptr() == table.data_ptr()


def test_different_rows_of_a_shared_table_have_different_digests():
    table, packer = torch.tensor([[1], [2], [1]]).share_memory_(), Packer()
    first, second, third = (packer.digest(packer.pack(row)) for row in table)
    assert first == third != second


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere a shared storage has a name, not a descriptor")
def test_more_shared_storages_than_descriptors_can_be_kept(tmp_path):
    source = """
        import resource, torch, memsafe

        def with_new_storages(indices):
            return [tables[index % 150] for index in indices], [torch.tensor(i).share_memory_() for i in indices[:20]]

        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        tables = [torch.zeros(2).share_memory_() for _ in range(150)]
        options = {"collate_fn": with_new_storages, "num_workers": 2, "multiprocessing_context": "fork"}
        kept = list(memsafe.DataLoader(range(3000), 150, **options))
        for rows, _ in kept:
            for row in rows:
                row += 1
        print({int(table[0]) for table in tables}, [int(new[1]) for _, new in kept] == [*range(1, 3000, 150)])
    """
    assert run_script(tmp_path, source, imported=TORCH) == ("{20} True\n", "")


@needs_fork
@pytest.mark.parametrize("shared", [False, True])
def test_rows_of_a_mapped_file_are_copied(tmp_path, shared):
    """Stock fails to send them, and waits for ever."""
    (path := tmp_path / "table").write_bytes(bytes(range(12)))
    table = torch.from_file(str(path), shared, 12, dtype=torch.uint8).reshape(4, 3)
    assert [row.tolist() for row in SafeDataLoader(table, None, num_workers=1)] == table.tolist()
