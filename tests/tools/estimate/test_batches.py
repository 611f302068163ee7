"""The batches that loaders give: lists of samples, graphs, padded text and `[x, y]`."""

import collections
import functools

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence
from torch.optim import SGD
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.budget_accuracy import Setup, measured_bytes
from benchmarks.budget_models import Case
from memsafe import find_batch_size, tensor_budget
from memsafe._base.text import MIB
from memsafe._tools.estimate.resizing import batch_size_of
from tests.tools.estimate.helpers import Branching, mlp, needs_forked_probes

zeros = torch.zeros
Pair = collections.namedtuple("Pair", "x y")


class Graphs:
    """Like PyG's batch, it is callable and has keys."""

    def __init__(self, nodes):
        self.x, self.edges = zeros(sum(nodes), 32), zeros(2, 3 * sum(nodes), dtype=torch.long)

    __call__ = keys = lambda self: ()


@pytest.mark.parametrize(
    ("batch", "size"),
    [
        ([zeros(8, 32), zeros(8, 1)], 8),
        ((zeros(8, 5), zeros(8, 5), zeros(8, 5)), 8),
        ([{"ids": zeros(8, 5), "paths": ["a"] * 8, "scale": zeros(())}, np.zeros(8)], 8),
        ({"pair": Pair(zeros(8, 5), zeros(8))}, 8),
        ([zeros(3, 9, 9)] * 2, None),
        ([zeros(7, 9)] * 5, None),
        (([zeros(3, 9, 9)] * 2, [{"boxes": zeros(3, 4)}] * 2), None),
        ([{"image": zeros(3, 9, 9)}] * 2, None),
        ({"images": [zeros(3, 9, 9)]}, None),
        ((zeros(50, 8), zeros(50, 8), zeros(8)), None),
        (Graphs([4, 5]), None),
    ],
)
def test_a_size_is_read_only_where_it_can_be_nothing_else(batch, size):
    assert batch_size_of(batch, 0) == size == tensor_budget(batch).batch_size


def on_graphs(model, batch):
    return model(batch.x)[batch.edges[0]].sum()


def classify(model, batch):
    x, y = batch
    return functional.cross_entropy(model(x), y)


def rows(size):
    return [torch.randn(size, 32), zeros(size, dtype=torch.long)]


def real_bytes(model, batch, step):
    return measured_bytes(Setup(Case(model, batch, None, step), SGD, False, "cpu"))


def test_an_example_of_unknown_size_gets_its_total_and_no_largest_batch():
    model, batch = mlp(), Graphs([40, 50])
    budget = tensor_budget(model, batch, step=on_graphs, optimizer=SGD)
    assert (budget.batch_size, budget.max_batch_size) == (None, None) and "pass the loader" in str(budget)
    assert budget.total_bytes == pytest.approx(real_bytes(model, batch, on_graphs), rel=0.02)
    with pytest.raises(ValueError, match=r"cannot be told.*pass the loader, or a function"):
        find_batch_size(model, batch, step=on_graphs, optimizer=SGD)


@needs_forked_probes
def test_a_loader_a_function_and_an_example_agree_and_the_loader_is_left_as_it_was():
    generator = torch.Generator().manual_seed(0)
    loader = DataLoader(TensorDataset(*rows(20)), 8, shuffle=True, generator=generator)
    ask = functools.partial(tensor_budget, mlp(), step=classify, optimizer=SGD, capacity="1MiB")
    example, before = rows(8), (generator.get_state(), torch.get_rng_state())
    budgets = ask(loader), ask(rows, batch_size=8), ask(example)
    assert len({(each.total_bytes, each.batch_size, each.max_batch_size) for each in budgets}) == 1
    assert budgets[0].max_batch_size > 20
    torch.testing.assert_close((generator.get_state(), torch.get_rng_state()), before)


@needs_forked_probes
def test_the_size_found_holds_for_the_longest_text_though_it_comes_late():
    texts = [zeros(60 if number == 90 else 5, 32) for number in range(100)]
    model, step = mlp(), lambda model, batch: model(batch).sum()
    loader = DataLoader(texts, 4, collate_fn=pad_sequence)
    size = find_batch_size(model, loader, step=step, optimizer=SGD, capacity="8MiB", fraction=1)
    assert 0.93 < real_bytes(model, zeros(60, size, 32), step) / (8 * MIB) <= 1


@needs_forked_probes
def test_a_step_that_cannot_be_traced_is_measured_on_the_loaders_own_batch():
    model, nodes = Branching(), [5, 5, 5, 5, 90, 90, 90, 100]
    budget = tensor_budget(model, DataLoader(nodes, 8, collate_fn=Graphs), step=on_graphs, optimizer=SGD)
    assert budget.method == "extrapolated"
    assert budget.total_bytes == pytest.approx(real_bytes(model, Graphs(nodes), on_graphs), rel=0.02)


def test_no_huge_batch_is_made_for_a_trace_and_a_slice_that_runs_out_misleads_nobody():
    sizes, data = [], rows(100)
    ask = functools.partial(tensor_budget, mlp(), step=classify, capacity="1GiB", batch_size=40)
    made = ask(lambda size: sizes.append(size) or rows(size))
    assert max(sizes) <= 4096 < made.max_batch_size and "extrapolated along a line" in str(made)
    sliced = ask(lambda size: [part[:size] for part in data])
    assert sliced.max_batch_size == pytest.approx(made.max_batch_size, rel=0.01)


def test_an_optimizer_means_training_mode_and_the_model_keeps_its_own():
    ask = functools.partial(tensor_budget, batch=zeros(500, 32), optimizer=SGD, capacity=1)
    loaded = nn.Sequential(mlp().eval())
    assert ask(loaded).total_bytes == ask(mlp().eval()).total_bytes == ask(mlp()).total_bytes
    assert [each.training for each in loaded.modules()] == [True] + [False] * 5


def test_every_loss_that_a_model_returns_is_counted():
    model = nn.ModuleList([nn.Linear(32, 1), nn.Linear(32, 4096)])
    ask = functools.partial(tensor_budget, model, zeros(2, 32), optimizer=SGD, capacity=1)
    budget = ask(step=lambda model, x: {str(number): head(x).sum() for number, head in enumerate(model)})
    assert budget.breakdown["gradients"] >= 32 * 4096 * 4


def test_a_step_with_an_update_of_its_own_is_stopped_before_it_changes_anything():
    model = mlp()
    optimizer = SGD(model.parameters(), momentum=0.9)
    classify(model, rows(2)).backward()

    def step(model, batch):
        optimizer.zero_grad()
        classify(model, batch).backward()
        optimizer.step()

    with pytest.raises(ValueError, match="only return the loss"):
        tensor_budget(model, rows(2), step=step, optimizer=optimizer)
    assert not optimizer.state and model[0].weight.grad is not None


@pytest.mark.parametrize(
    ("batch", "arguments", "error", "words"),
    [
        pytest.param(rows(8), {}, ValueError, "step=lambda model, batch", marks=needs_forked_probes),
        (rows(8), {"step": lambda batch: 0}, TypeError, "function of the model and the batch"),
        (rows(8), {"batch_size": 4}, TypeError, "needs a loader"),
        (rows, {"batch_size": 0}, ValueError, "at least 1"),
        (lambda: rows(8), {}, TypeError, "one argument, the size"),
        (lambda size: rows(8), {"batch_size": 4}, ValueError, "no larger a batch"),
        (DataLoader([rows(8)], batch_size=None), {}, ValueError, "batch_size=None.*Pass a function"),
        (TensorDataset(*rows(8)), {}, TypeError, "a DataLoader, or a function"),
    ],
)
def test_bad_input_is_named(batch, arguments, error, words):
    with pytest.raises(error, match=words):
        tensor_budget(mlp(), batch, **arguments)
