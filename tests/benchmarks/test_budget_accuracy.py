import json

import pytest

from benchmarks import budget_accuracy


def test_the_benchmark_compares_the_estimate_with_a_measured_peak(tmp_path, capsys):
    path = tmp_path / "rows.json"
    assert budget_accuracy.main(["unet3d", "--batch-size", "1", "--json", str(path)]) == 0
    rows = json.loads(path.read_text())["rows"]
    assert [row["mode"] for row in rows] == ["inference", "sgd", "adamw"]
    assert all(row["measured_bytes"] > row["estimated_bytes"]["4x weights"] for row in rows)
    assert "median error" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("estimates", "passes"),
    [((100, 102, 109), True), ((100, 100, 94), False), ((100, 100, 111), False), ((104,), False)],
)
def test_each_target_can_fail_it(estimates, passes):
    rows = [{"measured_bytes": 100, "estimated_bytes": {"memsafe": each}} for each in estimates]
    assert budget_accuracy.is_accurate(rows) == passes
