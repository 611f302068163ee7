"""The checker against what really happens under spawn. MEMSAFE_RELABEL=1 runs every script again, fixed ones too."""

import importlib.util
import multiprocessing
import os
import re

import pytest

from memsafe import check_main_guard
from memsafe._tools.guard import fix, sources
from memsafe._tools.guard.placement import UnsafeError
from tests.tools.guard.table import SCRIPTS, marked_lines, run_under_spawn

RELABEL = bool(os.environ.get("MEMSAFE_RELABEL"))
FAILING = [name for name, script in SCRIPTS.items() if script.label == "fails"]
UNFIXABLE = {"a default argument", "a class body", "the else of the guard", "click through main"}
SAMPLE = ["parent_process, which is None during the import", "lazy wrappers that are not advanced"]


def skip_what_cannot_run_here(script):
    if '"fork"' in script.source and "fork" not in multiprocessing.get_all_start_methods():
        pytest.skip("this system cannot fork")
    for package in re.findall(r"^(?:import|from) (\w+)", script.source, re.MULTILINE):
        if not importlib.util.find_spec(package):
            pytest.skip(f"{package} is not installed")


@pytest.mark.parametrize("name", SCRIPTS)
def test_findings_are_on_the_lines_that_fail_under_spawn(name, tmp_path):
    script = SCRIPTS[name]
    lines = [finding.line for finding in check_main_guard(script.write(tmp_path))]
    assert lines == marked_lines(script.source)
    assert bool(lines) == (script.label == "fails")


@pytest.mark.parametrize("name", SCRIPTS if RELABEL else SAMPLE)
@pytest.mark.slow
def test_the_label_is_what_happens_under_spawn(name, tmp_path):
    skip_what_cannot_run_here(SCRIPTS[name])
    label, output = run_under_spawn(SCRIPTS[name].write(tmp_path))
    assert label == SCRIPTS[name].label, output


@pytest.mark.parametrize("name", FAILING)
def test_the_fix_leaves_no_finding_or_declines(name, tmp_path):
    source = sources.read(SCRIPTS[name].write(tmp_path))
    if name in UNFIXABLE:
        with pytest.raises(UnsafeError, match=r"line \d+"):
            fix.with_guard(source)
        return
    fix.save(fix.with_guard(source))
    assert check_main_guard(source.path) == []


@pytest.mark.parametrize("name", [name for name in FAILING if name not in UNFIXABLE] if RELABEL else ["a pool"])
@pytest.mark.slow
def test_the_fixed_script_runs_under_spawn(name, tmp_path):
    skip_what_cannot_run_here(SCRIPTS[name])
    path = SCRIPTS[name].write(tmp_path)
    fix.save(fix.with_guard(sources.read(path)))
    label, output = run_under_spawn(path)
    assert (label, "4 batches" in output) == ("runs", True), output
