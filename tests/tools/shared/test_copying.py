import multiprocessing
import types

import numpy as np
import pytest
import torch

from memsafe import MemoryLimitError
from memsafe._base.text import MIB
from memsafe._tools.shared import copying
from memsafe._tools.shared.mailbox import Mailbox


@pytest.mark.parametrize("by_value", [False, True])
def test_a_copy_keeps_what_was_tied_and_shares_nothing_with_the_original(tmp_path, by_value):
    rows, weight = torch.arange(6.0), torch.nn.Parameter(torch.ones(2, dtype=torch.bfloat16))
    weight.mark = "kept"
    array = np.asfortranarray(np.arange(200_000).reshape(2, -1))
    original = [rows, rows[2:], weight, torch.empty(0), torch.eye(2).to_sparse(), array]
    copying.Copy([*original, multiprocessing.get_context("spawn")], {}).write(tmp_path, by_value=by_value)
    (*copy, context), was_by_value = copying.load(tmp_path)
    torch.testing.assert_close(copy, original)
    copy[0] += 1
    assert (copy[1][0], rows[2], copy[2].mark, was_by_value) == (3, 2, "kept", by_value)
    assert not rows.is_shared() and rows.untyped_storage().resizable() and context.get_start_method() == "spawn"


@pytest.mark.parametrize("make", [torch.zeros, np.zeros, lambda size: [str(number) for number in range(size // 4)]])
def test_a_copy_that_would_not_fit_is_refused_before_it_is_written(tmp_path, make):
    with pytest.raises(MemoryLimitError, match="part of the data"):
        copying.Copy(types.SimpleNamespace(data=make(MIB)), {}, most_bytes=MIB).write(tmp_path, by_value=False)
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) <= MIB


def test_a_message_is_received_only_when_all_of_it_is_there(tmp_path):
    caller, child = Mailbox(tmp_path, is_caller=True), Mailbox(tmp_path, is_caller=False)
    caller.send("x" * 300)
    with (tmp_path / "replies").open("ab", buffering=0) as replies:
        for byte in (tmp_path / "requests").read_bytes():
            assert caller.receive() is None
            replies.write(bytes([byte]))
    assert (caller.receive(), caller.receive(), child.receive()) == ("x" * 300, None, "x" * 300)
    caller.close()
    child.close()
