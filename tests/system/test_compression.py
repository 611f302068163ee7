from types import SimpleNamespace

import psutil

from memsafe._system import compression


def test_linux_adds_zswap_and_what_each_zram_device_really_uses(tmp_path):
    assert compression.on_linux(str(tmp_path)) is None
    for name, text in {
        "proc/meminfo": "MemTotal: 9000 kB\nZswap: 100 kB\nZswapped: 400 kB\n",
        "sys/block/zram0/mm_stat": "  90000  20000  24576  0  30000  1  0  0\n",
        "sys/block/zram1/mm_stat": "  9000  2000  4096  0  4096  1  0  0\n",
    }.items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(text)
    assert compression.on_linux(str(tmp_path)) == 102400 + 24576 + 4096


def test_windows_reads_the_working_set_of_the_stores_process(monkeypatch):
    def process(name, size_bytes):
        return SimpleNamespace(info={"name": name}, memory_info=lambda: SimpleNamespace(rss=size_bytes))

    processes = [process(None, 1), process("python.exe", 2)]
    monkeypatch.setattr(psutil, "process_iter", lambda attributes: processes)
    assert compression.on_windows() is None
    processes.append(process("MemCompression", 3))
    assert compression.on_windows() == 3


def test_macos_counts_the_pages_that_the_compressor_occupies():
    text = (
        "Mach Virtual Memory Statistics: (page size of 16384 bytes)\n"
        "Pages stored in compressor:      900.\nPages occupied by compressor:    300.\n"
    )
    assert compression.parse_vm_stat(text) == 300 * 16384
    assert compression.parse_vm_stat("") is None
