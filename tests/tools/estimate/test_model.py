import copy
import functools
import random
from collections import UserDict

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.optim import SGD, AdamW
from torch.utils.checkpoint import checkpoint

from memsafe import MemoryLimitError, tensor_budget
from memsafe._base.text import GIB
from tests.tools.estimate.helpers import Branching, labels_loss, mlp, needs_forked_probes, real_peak_bytes


def convolutional():
    block = nn.Conv2d(3, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 24, 3, stride=2)
    return nn.Sequential(*block, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(24, 10))


class Recurrent(nn.LSTM):
    def forward(self, x):
        return super().forward(x)[0][:, -1, :10]


class Deep(nn.Module):
    def __init__(self, reentrant=None):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(32, 256), nn.GELU(), nn.Linear(256, 32)) for _ in range(4))
        self.reentrant = reentrant

    def forward(self, x):
        x = self.blocks[0](x)
        for block in self.blocks[1:]:
            x = block(x) if self.reentrant is None else checkpoint(block, x, use_reentrant=self.reentrant)
        return x


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(2000, 64), nn.Linear(64, 2000, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, ids, mask=None):
        if mask is not None and not mask.all():
            ids = ids[:, : int(mask.sum(1).max())]
        return self.head(self.embedding(ids).mean(1))


def frozen():
    model = mlp(2048)
    model[0].requires_grad_(False)
    return model


def encoder():
    return nn.TransformerEncoderLayer(32, 4, 64, batch_first=True)


@pytest.mark.parametrize(
    ("build", "shape", "optimizer", "autocast"),
    [
        (mlp, (500, 32), None, False),
        (mlp, (4, 32), AdamW, False),
        (mlp, (4, 32), functools.partial(AdamW, foreach=True), False),
        (mlp, (4, 32), functools.partial(AdamW, fused=True), False),
        (mlp, (500, 32), SGD, True),
        (frozen, (64, 32), AdamW, False),
        (convolutional, (9, 3, 64, 64), None, False),
        (convolutional, (20, 3, 40, 40), SGD, False),
        (lambda: Recurrent(16, 64, 2, batch_first=True), (20, 50, 16), AdamW, False),
        (lambda: encoder().eval(), (10, 100, 32), None, False),
        (encoder, (10, 100, 32), SGD, False),
        (lambda: Deep(reentrant=False), (500, 32), SGD, False),
        (lambda: Deep(reentrant=True), (500, 32), SGD, False),
        (Tied, (4, 10), AdamW, False),
    ],
)
def test_the_estimate_is_the_allocators_peak(build, shape, optimizer, autocast):
    model = build()
    batch = torch.randint(2000, shape) if build is Tied else torch.randn(shape)
    loss = labels_loss(len(batch)) if build is not encoder and shape[1] != 100 else torch.sum
    budget = tensor_budget(model, batch, optimizer=optimizer, loss=loss, autocast=autocast, capacity=1)
    # An older torch has no fake kernel for its fused operators.
    assert budget.method == "traced" or (torch.__version__ < "2.13" and "no fake kernel" in budget.notes[0])
    assert budget.total_bytes == sum(budget.breakdown.values())
    assert budget.total_bytes == pytest.approx(real_peak_bytes(model, batch, optimizer, loss, autocast), rel=0.04)


def test_the_breakdown_names_each_part_and_the_heaviest_module():
    budget = tensor_budget(Tied(), torch.zeros(2, 3, dtype=torch.long), optimizer=AdamW)
    weight_bytes = 2000 * 64 * 4
    assert budget.breakdown["parameters"] == budget.breakdown["gradients"] == weight_bytes
    assert budget.breakdown["optimizer_state"] == 2 * weight_bytes + 4
    assert budget.breakdown["inputs"] == 48
    assert budget.modules[0] == ("embedding", 4 * weight_bytes + 4)


def test_a_model_on_meta_gives_the_same_figure_at_any_scale():
    with torch.device("meta"):
        small, huge, batch = mlp(), nn.Linear(10**6, 10**6, bias=False), torch.empty(8, 10**6)
    ask = functools.partial(tensor_budget, batch=torch.zeros(8, 32), optimizer=AdamW)
    assert ask(small).total_bytes == ask(mlp()).total_bytes
    budget = ask(huge, batch=batch)
    assert (budget.breakdown["parameters"], budget.fits, budget.max_batch_size) == (4 * 10**12, False, 0)


def test_accumulation_holds_the_gradients_through_the_forward_pass():
    ask = functools.partial(tensor_budget, Deep(), torch.zeros(500, 32), optimizer=SGD, capacity=1)
    plain, summed = ask(), ask(accumulation_steps=8)
    assert summed.total_bytes - plain.total_bytes == pytest.approx(plain.breakdown["parameters"], rel=0.05)


def test_an_enclosing_autocast_counts_and_no_grad_does_not():
    ask = functools.partial(tensor_budget, Deep(), torch.zeros(500, 32), optimizer=SGD, capacity=1)
    with torch.autocast("cpu", torch.bfloat16), torch.no_grad():
        enclosed = ask()
    assert enclosed.total_bytes == ask(autocast=torch.bfloat16).total_bytes < 0.7 * ask().total_bytes


def test_tuples_are_positional_mappings_are_keywords_and_their_values_are_known():
    ids, mask = torch.zeros(4, 50, dtype=torch.long), torch.arange(50).expand(4, 50) < 10
    budgets = [tensor_budget(Tied(), batch) for batch in ((ids, mask), UserDict(mask=mask, ids=ids))]
    assert [each.method for each in budgets] == ["traced"] * 2
    assert budgets[0].total_bytes == budgets[1].total_bytes


def pairwise(output):
    return (output @ output.t()).logsumexp(1).sum()


@pytest.mark.parametrize("make_loss", [labels_loss, lambda size: pairwise])
@pytest.mark.parametrize("example", [1, 8])
def test_the_largest_batch_fits_and_the_next_does_not(make_loss, example):
    def ask(size):
        return tensor_budget(mlp(), torch.zeros(size, 32), optimizer=AdamW, loss=make_loss(size), capacity="8MiB")

    most = ask(example).max_batch_size
    assert ask(most).fits
    assert not ask(most + 1).fits


@pytest.mark.parametrize("seed", [1, 3, 5])
def test_the_largest_batch_is_found_although_cuda_rounds_in_steps(seed):
    capacity = round(random.Random(seed).uniform(0.62, 0.7 + seed**3) * GIB)

    def ask(size):
        batch = torch.zeros(size, 3, 32, 32, device="meta")
        return tensor_budget(convolutional(), batch, optimizer=SGD, device="cuda", capacity=capacity)

    most = ask(8).max_batch_size
    assert ask(most).fits
    assert not ask(round(1.05 * most) + 1).fits


def test_sequence_first_batches_are_resized_along_batch_dim():
    budget = tensor_budget(nn.GRU(8, 8), torch.zeros(5, 3, 8), batch_dim=1, capacity="1MiB")
    assert budget.batch_size == 3
    assert tensor_budget(nn.GRU(8, 8), torch.zeros(5, budget.max_batch_size, 8), capacity="1MiB").fits


def test_a_step_that_works_at_one_size_only_has_no_largest_batch():
    budget = tensor_budget(mlp(), torch.zeros(7, 32), optimizer=SGD, loss=lambda output: output.view(70).sum())
    assert budget.max_batch_size is None
    assert "another batch size" in budget.notes[0]


@pytest.mark.parametrize("example", [300, 1000, 1700, 5000])
def test_the_smaller_batch_that_is_suggested_fits_when_labels_are_resized(example):
    def ask(size, **arguments):
        loss, capacity = labels_loss(size), example * 3000
        return tensor_budget(mlp(), torch.zeros(size, 32), optimizer=AdamW, loss=loss, capacity=capacity, **arguments)

    [suggested] = (each for each in ask(example).suggestions if each.change.startswith("batch"))
    size, passes = (int(word) for word in suggested.change.split() if word.isdigit())
    assert suggested.fits
    assert suggested.total_bytes == pytest.approx(ask(size, accumulation_steps=passes).total_bytes, rel=0.02)


def test_each_suggestion_is_what_the_change_gives():
    ask = functools.partial(tensor_budget, optimizer=AdamW, loss=torch.sum, capacity="6MiB")
    batch = torch.zeros(1000, 32)
    suggested = {each.change.split()[0]: each for each in ask(Deep(), batch).suggestions}
    size, passes = (int(word) for word in suggested["batch"].change.split() if word.isdigit())
    split = ask(Deep(), batch[:size], accumulation_steps=passes)
    assert split.fits and size * passes >= 1000
    assert suggested["batch"].total_bytes == pytest.approx(split.total_bytes, rel=0.02)
    assert suggested["mixed"].total_bytes == ask(Deep(), batch, autocast=True).total_bytes
    assert suggested["activation"].total_bytes <= ask(Deep(reentrant=False), batch).total_bytes
    assert not split.suggestions


def test_cuda_is_asked_about_without_one_and_never_holds_the_scores():
    model, batch = encoder(), torch.zeros(4, 1000, 32)
    on_cpu = tensor_budget(model, batch, optimizer=AdamW, capacity=1)
    on_gpu = tensor_budget(model, batch, optimizer=AdamW, device="cuda", capacity="1GiB")
    score_bytes = 4 * 4 * 1000**2 * 4
    assert on_gpu.breakdown["activations"] < score_bytes < on_cpu.breakdown["activations"]
    assert on_gpu.method == "traced" and on_gpu.breakdown["rounding"] and on_gpu.available_bytes == GIB


def test_wrappers_are_seen_through():
    model, batch = mlp(), torch.zeros(8, 32)
    expected_bytes = tensor_budget(model, batch, optimizer=AdamW).total_bytes
    for wrapped in (nn.DataParallel(model), nn.Sequential(torch.compile(model, backend="eager"))):
        assert tensor_budget(wrapped, batch, optimizer=AdamW).total_bytes == expected_bytes


def sparse():
    return nn.Sequential(nn.EmbeddingBag(1000, 512, sparse=True), nn.Linear(512, 10))


def lazy():
    return nn.Sequential(nn.LazyLinear(1024), nn.Linear(1024, 10))


def scripted():
    return torch.jit.script(mlp(1024))


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("build", [Branching, sparse, lazy, pytest.param(scripted, marks=needs_forked_probes)])
def test_what_cannot_be_traced_is_extrapolated_and_says_so(build):
    model, batch = build(), torch.ones(300, 32, dtype=torch.long if build is sparse else torch.float)
    kinds = [type(each) for each in model.modules()]
    budget = tensor_budget(model, batch, optimizer=SGD, loss=labels_loss(300))
    assert [type(each) for each in model.modules()] == kinds
    assert budget.method == "extrapolated"
    assert "extrapolated from real steps" in str(budget)
    model(batch)
    assert budget.total_bytes == pytest.approx(real_peak_bytes(model, batch, SGD, labels_loss(300)), rel=0.05)


def test_an_untraceable_model_too_large_to_run_is_an_error():
    with torch.device("meta"):
        model = Branching()
        model.unused = nn.Linear(10**7, 10**7)
    with pytest.raises(MemoryLimitError, match="data-dependent"):
        tensor_budget(model, torch.zeros(2, 32))


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(32, 16), nn.BatchNorm1d(16, momentum=None), nn.Dropout())
        self.calls, self.history, self.plain = 0, [], torch.zeros(1)

    def forward(self, x):
        self.calls += 1 + random.random() + np.random.rand() + torch.rand(()).item()
        self.plain += 1
        self.history.append(output := self.layers(x.mul_(2)))
        return output


@pytest.mark.parametrize("outcome", ["returns", "raises", "interrupted"])
def test_everything_is_left_as_it_was(outcome):
    model, scale, batch = Stateful(), nn.Parameter(torch.ones(1)), torch.randn(8, 32)
    optimizer = AdamW([{"params": model.parameters()}, {"params": [scale], "lr": 0.5}])
    torch.optim.lr_scheduler.StepLR(optimizer, 1)
    (model(batch) * scale).sum().backward()
    optimizer.step()
    pending = (model(batch) * scale).sum()
    parameters = [*model.parameters(), scale]

    def state():
        tensors = model.state_dict(), optimizer.state_dict()["state"], [each.grad for each in parameters]
        randoms = torch.get_rng_state(), random.getstate()[1], np.random.get_state()[1]
        return tensors, randoms, batch, scale.detach(), model.plain, model.calls, len(model.history)

    def loss(output):
        if outcome != "returns":
            raise KeyboardInterrupt if outcome == "interrupted" else KeyError
        return (output * scale).sum() + sum(each.sum() for each in model.parameters())

    before = copy.deepcopy(state())
    try:
        assert tensor_budget(model, batch, optimizer=optimizer, loss=loss, capacity="20KiB").method == "traced"
    except (ValueError, KeyboardInterrupt):
        assert outcome != "returns"
    torch.testing.assert_close(state(), before, rtol=0, atol=0)
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=False))
    pending.backward()  # It would raise if a version counter had moved.


def test_a_factory_may_close_over_the_model():
    model, batch = mlp(), torch.zeros(2, 32)
    budget = tensor_budget(model, batch, optimizer=lambda: AdamW(model[0].parameters()))
    assert budget.breakdown["optimizer_state"] == 2 * 33 * 256 * 4 + 8


@pytest.mark.parametrize(
    ("batch", "arguments", "error", "words"),
    [
        (torch.zeros(8, 31), {}, ValueError, r"rejects this batch \(\(8, 31\).*cannot be multiplied"),
        (torch.zeros(8, 32, dtype=torch.float64), {}, ValueError, "rejects this batch.*dtype"),
        ({"x": torch.zeros(8, 32)}, {}, ValueError, "unexpected keyword argument 'x'"),
        (torch.zeros(0, 32), {}, ValueError, "empty"),
        (None, {}, TypeError, "example batch"),
        (torch.zeros(8, 32), {"optimizer": "adam"}, TypeError, "optimizer must be"),
        (torch.zeros(8, 32), {"optimizer": torch.optim.LBFGS}, ValueError, "closure"),
        (torch.zeros(8, 32), {"optimizer": SGD, "loss": functional.relu}, ValueError, "one element"),
        (torch.zeros(8, 32), {"autocast": torch.int8}, ValueError, "autocast must be"),
        (torch.zeros(8, 32), {"optimizer": SGD, "accumulation_steps": 0}, ValueError, "at least 1"),
    ],
)
def test_bad_input_is_named(batch, arguments, error, words):
    with pytest.raises(error, match=words):
        tensor_budget(mlp(), batch, **arguments)


def test_an_optimizer_of_another_model_is_named():
    """Not a row above: the first optimizer imports much of torch, and every test's forks would pay for that."""
    with pytest.raises(ValueError, match="another model"):
        tensor_budget(mlp(), torch.zeros(8, 32), optimizer=SGD(mlp().parameters()))


def test_an_id_outside_the_embedding_is_rejected():
    with pytest.raises(ValueError, match="out of range"):
        tensor_budget(Tied(), torch.full((2, 3), 2000))
