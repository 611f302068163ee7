import pytest
import torch
from torch.utils.data import TensorDataset

from memsafe import SafeDataLoader


class Subclass(torch.Tensor):
    pass


def lazy_views(side):
    """Tensors whose values are not those in their memory."""
    grid = torch.arange(1.0, side * side + 1).reshape(side, side)
    conjugated = torch.complex(grid, -grid).conj()
    zeros = torch._efficientzerotensor(side, side)
    return [conjugated, conjugated.imag, conjugated.T[::2], conjugated.imag.as_subclass(Subclass), zeros]


def assert_equal_values(got, expected):
    assert len(got) == len(expected)
    for ours, theirs in zip(got, expected, strict=True):
        assert type(ours) is type(theirs) and ours.requires_grad == theirs.requires_grad
        assert torch.equal(ours.to_dense(), theirs.to_dense())


def lazy_views_and_what_holds_them(side):
    views = lazy_views(side)
    row = views[0][0, :2]
    views += [torch.nn.Parameter(views[0]), views[1].detach().requires_grad_()]
    views += [torch.sparse_coo_tensor([[0, 1]], values) for values in (row, row.imag)]
    return [*views, torch.sparse_csr_tensor([0, 2], [0, 1], row)]


@pytest.mark.filterwarnings("ignore:Sparse")
def test_unbatched_lazy_views_arrive_with_their_values(start_method):
    small, large = map(lazy_views_and_what_holds_them, (3, 150))
    views = small + large
    assert_equal_values(list(SafeDataLoader(views, None, num_workers=1, multiprocessing_context=start_method)), views)
    for views in (small, large):
        assert_equal_values(*SafeDataLoader([views], None, num_workers=1), views)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("side", [3, 200])
def test_batched_and_gathered_lazy_views_arrive_with_their_values(side, workers):
    views = lazy_views(side)
    [batch] = SafeDataLoader([views, views], 2, num_workers=workers)
    assert_equal_values(batch, [torch.stack([view, view]) for view in views])
    whole = [views[0], views[1], views[4]]
    assert_equal_values(*SafeDataLoader(TensorDataset(*whole), side, num_workers=workers), whole)


def test_an_object_that_a_batch_holds_twice_arrives_as_one():
    tensor, names = torch.zeros(2), ["a"]
    loop = [tensor]
    loop.append(loop)
    batches = [(tensor, tensor), {"x": names, "y": names}, loop, [frozenset(), tensor]]
    pair, named, looped, with_set = SafeDataLoader(range(4), None, collate_fn=batches.__getitem__, num_workers=1)
    assert pair[0] is pair[1] and named["x"] is named["y"] and looped[1] is looped
    assert with_set[0] == frozenset() and torch.equal(with_set[1], tensor)
