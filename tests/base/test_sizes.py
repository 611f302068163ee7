import numpy as np
import pytest

from memsafe._base.sizes import parse_size_bytes


@pytest.mark.parametrize(
    ("size", "expected_bytes"),
    [
        *((4096, 4096), (np.int64(7), 7), (2e9, 2 * 10**9), ("1_000", 1000), ("1e6", 10**6), ("12 bytes", 12)),
        *(("2GiB", 2 << 30), ("512 mb", 512 * 10**6), (" 1.5 kib\n", 1536), ("4g", 4 << 30), ("8Gi", 8 << 30)),
        *((".5TB", 5 * 10**11), ("25%", 250), ("12.5 %", 125), ("100%", 1000)),
    ],
)
def test_sizes_are_read_as_people_write_them(size, expected_bytes):
    assert parse_size_bytes(size, 1000, "size") == expected_bytes


@pytest.mark.parametrize("size", ["", "GiB", "-1GiB", "0", "0%", "101%", "1,5 GB", "2 GB each", 0.25, float("inf")])
def test_a_size_that_makes_no_sense_is_refused(size):
    with pytest.raises(ValueError, match=r"^size "):
        parse_size_bytes(size, 1000, "size")


@pytest.mark.parametrize("size", [True, [1], b"1"])
def test_a_size_of_the_wrong_type_is_refused(size):
    with pytest.raises(TypeError):
        parse_size_bytes(size, 1000, "size")
