"""On a torch whose private names have moved, the batches are stock's and there is one warning."""

import pytest

from tests.scripts import run_script
from tests.warm import TORCH

SOURCE = """
    import sys, warnings, torch
    from torch.utils.data import DataLoader as Stock
    from torch.utils.data._utils import fetch, worker

    def batches(make):
        torch.manual_seed(0)
        return [batch.tolist() for batch in make(range(6), 2, shuffle=True)]

    if sys.argv[1] == "gone":
        del worker._generate_state
    else:
        worker.WorkerInfo = lambda *, id, num_workers, seed, dataset, something_new: None
    import memsafe
    warnings.simplefilter("always")
    expected, untouched = batches(Stock), dict(vars(Stock))
    assert batches(memsafe.DataLoader) == batches(lambda *a, **k: memsafe.wrap(Stock(*a, **k))) == expected
    memsafe.install()
    assert dict(vars(Stock)) == untouched
    loader = memsafe.DataLoader(range(6), memory_budget="1GiB")
    loader.load_state_dict(loader.state_dict())
    print(type(iter(loader)).__module__, loader.plan.reasons, repr(loader), loader.stats().batches)
"""


@pytest.mark.parametrize(("change", "named"), [("gone", "_generate_state"), ("changed", "something_new")])
def test_a_moved_name_means_stocks_iterator_and_one_warning(tmp_path, change, named):
    output, errors = run_script(tmp_path, SOURCE, change, imported=TORCH)
    assert output.startswith("torch.utils.data.dataloader") and "not supported" in output
    assert errors.count("MemsafeWarning") == 1 and named in errors and "script.py" in errors
