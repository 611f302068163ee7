"""What the loader really says, so that a change of its words cannot leave `explain` behind."""

import os
import signal
import sys
import time
import warnings

import pytest

from memsafe import DataLoader, MemoryLimitError, MemsafeWarning, explain

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs fork and SIGKILL")
KEPT = []


class Rows:
    def __init__(self, act):
        self.act = act

    def __len__(self):
        return 40

    def __getitem__(self, index):
        self.act(index)
        return index


def load(act, **options):
    return list(DataLoader(Rows(act), num_workers=1, multiprocessing_context="fork", **options))


def leak(_):
    KEPT.append(b"x" * (4 << 20))


def explained_warning(act, **options):
    with pytest.warns(MemsafeWarning) as caught:
        load(act, **options)
    last = [each for each in caught if each.category is MemsafeWarning][-1]
    printed = explain(warnings.formatwarning(last.message, last.category, last.filename, last.lineno))
    assert printed.kind == explain(last.message).kind == explain(str(last.message)).kind
    return printed


def test_the_restart_of_a_worker_that_grew_is_explained():
    explanation = explained_warning(leak, memory_budget="80MiB")
    assert explanation.kind == "cpu_allocator" and "its growth" in explanation.cause


@pytest.mark.parametrize(
    ("fail", "kind"),
    [
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "worker_killed"),
        (lambda: os._exit(3), "worker_exited"),
        (lambda: bytes(1 << 60), "cpu_allocator"),
    ],
)
def test_the_replacement_of_a_worker_is_explained_by_what_became_of_it(tmp_path, fail, kind):
    def fail_once(index):
        if index == 20 and not (tmp_path / "failed").exists():
            (tmp_path / "failed").touch()
            fail()

    explanation = explained_warning(fail_once)
    assert explanation.kind == kind and explanation.cause.endswith("the run went on.")


@pytest.mark.filterwarnings("ignore::memsafe.MemsafeWarning")
def test_a_sample_timeout_is_explained_from_its_message_alone():
    with pytest.raises(RuntimeError, match="sample_timeout") as caught:
        load(lambda index: time.sleep(60 * (index == 3)), sample_timeout=0.2)
    assert explain(str(caught.value)).kind == "worker_timeout"


@pytest.mark.filterwarnings("ignore::memsafe.MemsafeWarning")
@pytest.mark.parametrize("options", [{"memory_budget": "2MiB"}, {"memory_budget": "80MiB", "exact": True}])
def test_a_refusal_is_explained_from_its_message_alone(options):
    with pytest.raises(MemoryLimitError) as caught:
        load(leak, **options)
    assert "memsafe stopped" in explain(str(caught.value)).cause
