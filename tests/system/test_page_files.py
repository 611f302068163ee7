import sys

import pytest

from memsafe._base.text import GIB, MIB
from memsafe._system.limits import Space
from memsafe._system.page_files import PageFiles, page_files, parse_settings

DRIVES = {"?": Space(800 * GIB, 50 * GIB), "C": Space(800 * GIB, 50 * GIB), "D": Space(80 * GIB, GIB), "E": Space()}


@pytest.mark.parametrize(
    ("entries", "expected"),
    [
        ([r"?:\pagefile.sys"], PageFiles(True, 0, 48 * GIB, 50 * GIB)),
        ([r"D:\pagefile.sys 0 0"], PageFiles(True, 0, 10 * GIB, GIB)),
        ([r"\??\C:\page file.sys 16 4096"], PageFiles(False, 16 * MIB, 4 * GIB, 50 * GIB)),
        ([r"C:\pagefile.sys 1024 2048", r"D:\pagefile.sys"], PageFiles(True, GIB, 12 * GIB, 51 * GIB)),
        ([r"E:\pagefile.sys 0 0"], PageFiles(True, 0, 48 * GIB, None)),
        ([], PageFiles(False, 0, 0, None)),
        ([""], PageFiles(False, 0, 0, None)),
        (["nonsense"], PageFiles()),
    ],
)
def test_the_registrys_entries_give_how_far_the_page_files_may_grow(entries, expected):
    assert parse_settings(entries, 16 * GIB, DRIVES.__getitem__) == expected


def test_only_windows_has_settings():
    settings = page_files(16 * GIB)
    assert settings.maximum_bytes is not None if sys.platform == "win32" else settings is None


@pytest.mark.parametrize(
    ("settings", "size_gib", "growth_gib"),
    [
        (PageFiles(True, 0, 48 * GIB, 500 * GIB), 2, 46),
        (PageFiles(True, 0, 48 * GIB, 12 * GIB), 2, 10),
        (PageFiles(True, 0, 48 * GIB, GIB), 2, 0),
        (PageFiles(True, 0, 48 * GIB, 500 * GIB), 0, 0),
        (PageFiles(False, 4 * GIB, 4 * GIB, 500 * GIB), 8, 0),
        (PageFiles(), 2, 0),
    ],
    ids=["managed", "little disk", "full disk", "none until a restart", "fixed", "unknown"],
)
def test_page_files_grow_to_their_maximum_or_until_the_drive_is_nearly_full(settings, size_gib, growth_gib):
    assert settings.growth_bytes(size_gib * GIB) == growth_gib * GIB
