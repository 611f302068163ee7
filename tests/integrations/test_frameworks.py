"""Real frameworks give stock's losses on batches that the engine made. The training is in `programs/`."""

import functools
import json
import re

import pytest

from tests.launching import launch, needs, needs_torchrun, two_ranks
from tests.scripts import ROOT
from tests.warm import FRAMEWORKS

pytestmark = pytest.mark.slow
ONE_OR_TWO_RANKS = pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=needs_torchrun)])


@pytest.fixture(scope="module")
def trials(tmp_path_factory):
    """For each rank, what a program saw in each of its trials."""

    @functools.cache
    def run(program, *launcher):
        folder = tmp_path_factory.mktemp(program)
        imported = FRAMEWORKS if program in ("on_lightning", "on_hugging_face") else ()
        try:
            launch(folder, *launcher, "-m", f"tests.integrations.programs.{program}", imported=imported)
        except (Exception, pytest.fail.Exception) as error:  # Kept, or each test would run the program again.
            return error
        return folder

    def read(program, ranks, *launcher, runs_once=False):
        if isinstance(outcome := run(program, *launcher), BaseException):
            raise outcome
        folder = outcome / ("" if runs_once else str(ranks))
        return [json.loads((folder / f"rank{rank}.json").read_text()) for rank in range(ranks)]

    read.folder_of = run
    return read


def assert_as_stock(safe, stock):
    assert safe["losses"] == stock["losses"] and len(set(stock["losses"])) > 4
    assert (safe["makers"], stock["makers"], safe["warnings"]) == ([True], [False], [])


def assert_goes_on(resumed, whole, step):
    assert resumed["losses"] == whole["losses"][step:] != [] and resumed["makers"] == [True]


@needs("lightning")
@ONE_OR_TWO_RANKS
class TestLightning:
    @pytest.mark.parametrize("given_as", ["hook", "argument"])
    @pytest.mark.parametrize(("safe", "stock"), [("safe", "stock"), ("installed", "stock"), ("wrapped", "subclass")])
    def test_losses_are_stocks_and_the_budget_outlasts_a_rebuild(self, trials, ranks, given_as, safe, stock):
        for seen in trials("on_lightning", ranks):
            assert_as_stock(seen[f"{safe}/{given_as}"], seen[f"{stock}/{given_as}"])
            assert seen[f"{safe}/{given_as}"]["notes"]["budget"] == (None if safe == "installed" else "1GiB")

    @pytest.mark.parametrize(
        ("run", "steps"), [("map", (2, 4, 5)), ("limited", (2, 3)), ("auto", (2,)), ("stream", (2, 3, 4))]
    )
    def test_a_resumed_run_is_the_rest_of_an_uninterrupted_one(self, trials, ranks, run, steps):
        for seen in trials("on_lightning", ranks):
            for step in steps:
                assert_goes_on(seen[f"{run}/{step}"], seen[f"{run}/whole"], step)


@needs("lightning")
@needs_torchrun
def test_memsafe_may_be_first_used_inside_lightnings_hook(tmp_path):
    program = ROOT / "tests/integrations/programs/in_lightning_hook.py"  # Its package imports the loader.
    launch(tmp_path, program, imported=FRAMEWORKS)
    trials = json.loads((tmp_path / "trials.json").read_text())
    stock = trials.pop("stock")
    assert stock["sampler"] == "DistributedSampler" and stock["rows"] != sorted(stock["rows"]) and len(trials) == 9
    for name, seen in trials.items():
        options = [None, None] if name == "installed" else ["1GiB", True]
        assert seen == {**stock, "options": options, "auto": "auto" in name, "by_engine": True}, name


@needs("accelerate", "transformers", "datasets", "torchdata")
class TestHuggingFace:
    @ONE_OR_TWO_RANKS
    @pytest.mark.parametrize(
        "name", ["accelerate/installed", "accelerate/wrapped", "accelerate stream/wrapped", "trainer/installed"]
    )
    def test_accelerate_and_the_trainer_give_stocks_losses(self, trials, ranks, name):
        for seen in trials("on_hugging_face", ranks):
            assert_as_stock(seen[name], seen[f"{name.partition('/')[0]}/stock"])

    @pytest.mark.parametrize("name", ["mapped/safe", "streaming/safe", "trainer stream/installed"])
    def test_datasets_give_stocks_losses(self, trials, name):
        [seen] = trials("on_hugging_face", 1)
        assert_as_stock(seen[name], seen[f"{name.partition('/')[0]}/stock"])

    @pytest.mark.parametrize(
        ("name", "ranks"), [("trainer", 1), pytest.param("trainer", 2, marks=needs_torchrun), ("trainer stream", 1)]
    )
    def test_a_resumed_trainer_is_the_rest_of_an_uninterrupted_one(self, trials, name, ranks):
        for seen in trials("on_hugging_face", ranks):
            assert_goes_on(seen[f"{name}/resumed"], seen[f"{name}/stock"], 3)

    def test_a_streaming_dataset_seeks_to_its_saved_position(self, trials):
        resumed = trials("on_hugging_face", 1)[0]["streaming/resumed"]
        assert resumed["notes"]["rest"] == resumed["notes"]["whole"][3:] != [] and not resumed["warnings"]

    @pytest.mark.parametrize("name", ["accelerate/dropped", "trainer/dropped"])
    def test_a_swap_for_a_stock_loader_gets_one_warning_with_the_fix(self, trials, name):
        dropped = trials("on_hugging_face", 1)[0][name]
        [warning] = dropped["warnings"]
        assert "Accelerate" in warning and "memsafe.install()" in warning and dropped["makers"] == [False]

    def test_the_budget_outlasts_prepare_and_pickling(self, trials):
        [seen] = trials("on_hugging_face", 1)
        assert seen["accelerate/wrapped"]["notes"] == {"budget": "1GiB", "batches": 12}
        assert seen["accelerate/pickled"]["notes"] == {"budget": "1GiB", "makers": [True]}
        assert seen["accelerate/budget"]["notes"]["refusal"].startswith("memory_budget is 1000 B")

    def test_torchdatas_loader_is_refused_by_wrap_and_pointed_out_by_install(self, trials):
        seen = trials("on_hugging_face", 1)[0]["torchdata"]
        assert "state_dict()" in seen["notes"]["refusal"]
        assert len(seen["warnings"]) == 1 and "not protected for this StatefulDataLoader" in seen["warnings"][0]


@needs_torchrun
def test_unedited_ddp_under_memsafe_run_gives_stocks_losses(trials):
    first, second = trials("on_torchrun", 2, "-m", "memsafe", "run", "torchrun", *two_ranks()[2:], runs_once=True)
    assert first["run"]["losses"] != second["run"]["losses"]
    for seen in (first, second):
        assert_as_stock(seen["run"], seen["stock"])


@needs("ray")
@needs_torchrun
class TestRay:
    @pytest.fixture
    def ranks(self, trials, monkeypatch):
        monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
        monkeypatch.setenv("RAY_worker_niceness", "0")  # At Ray's low priority, the tests beside them starve them.
        return trials("on_ray", 2, runs_once=True)

    def test_the_tests_of_the_ray_executor_pass_on_the_same_cluster(self, ranks, trials):
        report = (trials.folder_of("on_ray") / "tests.txt").read_text()
        assert not re.search(r"^(FAILED|ERROR|SKIPPED) ", report, re.MULTILINE), report
        assert all(re.search(rf"^PASSED \S*{name}", report, re.MULTILINE) for name in ("test_contract", "on_ray")), (
            report
        )

    def test_the_example_learns_and_counts_its_ranks(self, ranks):
        for seen in ranks:
            assert seen["example"]["notes"]["output"] == "slope 3.0, from 64 batches on each of this node's 2 ranks\n"

    @pytest.mark.parametrize("name", ["installed", "safe", "actors", "own sampler", "own sampler, installed"])
    def test_a_prepared_loader_gives_stocks_losses(self, ranks, name):
        assert ranks[0][name]["losses"] != ranks[1][name]["losses"]
        for seen in ranks:
            assert_as_stock(seen[name], seen["stock"])
            assert seen[name]["notes"]["batches"] == (None if name == "own sampler" else 6)

    def test_options_outlast_prepare(self, ranks):
        for seen in ranks:
            assert seen["budget"]["notes"]["refusal"].startswith("memory_budget is 1000 B")
            assert seen["auto"]["makers"] == [True] and seen["auto"]["losses"] != seen["stock"]["losses"]

    def test_a_swap_for_a_stock_loader_gets_one_warning_with_the_fix(self, ranks):
        [warning] = ranks[0]["dropped"]["warnings"]
        assert "Ray" in warning and "memsafe.install()" in warning and ranks[0]["dropped"]["makers"] == [False]

    def test_the_workers_share_one_list(self, ranks):
        assert ranks[0]["shared"]["notes"] == ranks[1]["shared"]["notes"] != {}
