import codecs
import os
import stat
import textwrap
from pathlib import Path

import pytest

from memsafe._tools.guard import fix, sources
from memsafe._tools.guard.placement import UnsafeError
from tests.tools.guard.table import run_under_spawn

START = "from torch.utils.data import DataLoader\nloader = DataLoader([1], num_workers=1)\n"
DATASET = "class Rows:\n    def __getitem__(self, index):\n        return TABLE[index]\n"
GUARD = 'if __name__ == "__main__":\n'


@pytest.fixture
def script(tmp_path):
    return tmp_path / "train.py"


def fixed(script, content):
    script.write_bytes(content if isinstance(content, bytes) else content.encode())
    fix.save(fix.with_guard(sources.read(script)))
    return script.read_bytes()


def test_the_fixed_script_runs_under_spawn_with_what_its_workers_need(script):
    before = """\
        from torch.utils.data import DataLoader

        # A first look.
        print("first", next(iter(DataLoader([7], num_workers=1))).item())
        import math
        BASE = 4
        SCALE = math.sqrt(BASE)
        total = 0

        class Rows:
            def __len__(self):
                return 3
            def __getitem__(self, index):
                return index * SCALE

        for batch in DataLoader(Rows(), num_workers=1):
            total += batch.item()  # Summed.

        print(f'''total
          {total}''')
    """
    after = """\
        from torch.utils.data import DataLoader

        if __name__ == "__main__":
            # A first look.
            print("first", next(iter(DataLoader([7], num_workers=1))).item())
        import math
        BASE = 4
        SCALE = math.sqrt(BASE)
        if __name__ == "__main__":
            total = 0

        class Rows:
            def __len__(self):
                return 3
            def __getitem__(self, index):
                return index * SCALE

        if __name__ == "__main__":
            for batch in DataLoader(Rows(), num_workers=1):
                total += batch.item()  # Summed.

            print(f'''total
          {total}''')
    """
    assert fixed(script, textwrap.dedent(before)).decode() == textwrap.dedent(after)
    label, output = run_under_spawn(script)
    assert (label, output.count("first 7\n"), output.count("total\n  6.0\n")) == ("runs", 1, 1), output


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(("mark", "encoding"), [(b"", "latin-1"), (codecs.BOM_UTF8, "utf-8"), (b"", "utf-8")])
def test_encoding_and_line_endings_are_kept_and_a_second_fix_changes_nothing(script, mark, encoding, newline):
    def encoded(body):
        return mark + f"# coding: {encoding}\n{START}{body}".replace("\n", newline).encode(encoding)

    expected = encoded(f"{GUARD}    list(loader)  # é\n\n    x = 'a\\\nb' + \\\n      'é'")
    assert fixed(script, encoded("list(loader)  # é\n\nx = 'a\\\nb' + \\\n  'é'")) == expected
    assert fixed(script, expected) == expected


def test_the_scripts_own_indentation_is_used(script):
    assert (
        fixed(script, START + "for x in loader:\n\tpass\n").decode() == f"{START}{GUARD}\tfor x in loader:\n\t\tpass\n"
    )


def test_a_line_after_a_form_feed_is_guarded_too(script):
    assert fixed(script, START + "list(loader)\n\fx = 1\n").decode() == f"{START}{GUARD}    list(loader)\n\f    x = 1\n"


@pytest.mark.parametrize(
    "statement",
    [
        "import sys; import os\n",
        "import sys\nsys.path.append('lib')\n",
        "from PIL import ImageFile\nImageFile.LOAD_TRUNCATED_IMAGES = True\n",
        "import torch\ntorch.set_default_dtype(torch.float64)\n",
        "import collections\nRow = collections.namedtuple('Row', 'image label')\n",
        "try:\n    import cv2\nexcept ImportError:\n    cv2 = None\n",
        "@decorated\ndef helper():\n    return result\n",
        "TABLE = []\nTABLE.append(1)\n" + DATASET,
        "TABLE = []\ndef fill(rows):\n    rows.append(1)\nfill(TABLE)\n" + DATASET,
        "PAD = 0\ndef collate(rows):\n    return PAD\n" + GUARD + "    DataLoader([], collate_fn=collate)\n",
    ],
)
def test_what_workers_need_stays_outside_the_guard(script, statement):
    result = fixed(script, f"{START}result = list(loader)\n{statement}").decode()
    assert result == f"{START}{GUARD}    result = list(loader)\n{statement}"


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("TABLE = list(loader)\n", "workers may need `TABLE`, but line 6 sets it"),
        ("rows = list(loader)\nTABLE = rows[:2]\n", "workers may need `rows`"),
        ("TABLE = []\nfor x in loader:\n    TABLE.append(x)\n", "workers may need `TABLE`"),
        ("def main():\n    global TABLE\n    TABLE = list(loader)\nmain()\n", "workers may need `TABLE`"),
        ("TABLE = [1]\nlist(loader)\nTABLE = [2]\n", "line 8 changes it after some have started"),
        ("TABLE = [[1]]\nrow = TABLE[0]\nlist(loader)\nrow[0] = 2\n", "line 9 changes it after some have started"),
        ("Rows.mean = sum(loader)\n", "workers may need `Rows`"),
        ("with open('x'):\n    class More: pass\n    list(loader)\n", "workers may need `More`"),
        (f"list(loader)\n{GUARD}    size = 1\nTABLE = [size]\n", "`size` is set only under a guard"),
        ("import json; list(loader)\n", "in an import or a definition"),
    ],
)
def test_an_unsafe_fix_is_declined_with_the_reason(script, body, reason):
    with pytest.raises(UnsafeError, match=reason):
        fixed(script, START + DATASET + body)
    assert script.read_bytes().decode() == START + DATASET + body


def test_what_the_script_sets_in_a_module_beside_it_is_not_taken_from_workers(script):
    script.with_name("settings.py").write_text("SCALE = 1\n")
    with pytest.raises(UnsafeError, match="workers may need `settings`"):
        fixed(script, f"import settings\n{START}for epoch in range(2):\n    settings.SCALE = epoch\n    list(loader)\n")
    result = fixed(script, f"import settings\n{START}list(loader)\nsettings.save(loader)\n").decode()
    assert result.endswith(f"{GUARD}    list(loader)\n    settings.save(loader)\n")


def test_the_start_method_is_not_set_again_in_workers(script):
    result = fixed(script, f"import multiprocessing as mp\n{START}list(loader)\nmp.set_start_method('spawn')\n")
    assert result.endswith(b"\n    mp.set_start_method('spawn')\n")


@pytest.mark.parametrize("line", ["from train import rows", "import os, train as t", "from . import train"])
def test_a_script_that_another_imports_is_left_alone(script, line):
    script.with_name("report.py").write_text(f"import training\n{line}\n")
    with pytest.raises(UnsafeError, match=r"report\.py imports it"):
        fixed(script, START + "rows = list(loader)\n")


@pytest.mark.skipif(os.name != "posix", reason="needs modes and links")
def test_the_mode_and_a_link_are_kept(script):
    target = script.with_name("real.txt")
    target.touch()
    target.chmod(0o750)
    script.symlink_to(target)
    assert GUARD.encode() in fixed(script, START + "list(loader)\n")
    assert script.is_symlink()
    assert stat.S_IMODE(target.stat().st_mode) == 0o750


def test_a_failed_write_leaves_the_old_file_and_nothing_else(script, monkeypatch):
    script.write_text(START + "list(loader)\n")
    guarded = fix.with_guard(sources.read(script))

    def fill_the_disk(path, content):
        path.write_text("half")
        raise OSError("No space left on device")

    monkeypatch.setattr(Path, "write_bytes", fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        fix.save(guarded)
    assert script.read_text() == START + "list(loader)\n"
    assert list(script.parent.iterdir()) == [script]
