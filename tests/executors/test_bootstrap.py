"""A missing guard, under a real spawn."""

import multiprocessing

import pytest

from tests.scripts import run_script
from tests.warm import TORCH

UNGUARDED = """\
    import sys, memsafe
    def train(loader):
        for batch in loader:
            print("trained")
    train(memsafe.DataLoader(range(4), num_workers=2, multiprocessing_context=sys.argv[1]))
"""


@pytest.mark.parametrize("method", sorted(set(multiprocessing.get_all_start_methods()) - {"fork"}))
def test_a_missing_guard_is_one_short_error_with_the_line_and_the_fix(tmp_path, monkeypatch, method):
    (notes := tmp_path / "t").mkdir()
    if method == "spawn":  # A fork server's socket needs a short path.
        monkeypatch.setenv("TMPDIR", str(notes))
    output, errors = run_script(tmp_path, UNGUARDED, method, exit_code=1)
    assert not output and not list(notes.iterdir())
    assert errors.count("Traceback") == 1 and errors.count("File ") < 8, errors
    message = errors.splitlines()[-1]
    assert "script.py:5: missing __main__ guard" in message and "(at line 3)" in message
    assert 'if __name__ == "__main__":' in message


def test_what_works_under_spawn_is_not_refused(tmp_path):
    source = """
        import multiprocessing, memsafe
        class Names:
            def __len__(self): return 1
            def __getitem__(self, index): return multiprocessing.current_process().name
        loader = memsafe.DataLoader(Names(), None, num_workers=1, multiprocessing_context="spawn")
        peek = list(memsafe.DataLoader(range(2)))
        try:
            print(*loader)
        except RuntimeError:  # In the worker, which then goes on.
            pass
    """
    assert run_script(tmp_path, source, imported=TORCH) == ("SpawnProcess-1\n", "")
