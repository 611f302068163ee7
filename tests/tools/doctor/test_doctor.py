import json
from dataclasses import replace

import pytest

from memsafe._base.text import GIB, MIB
from memsafe._system import Gpu, Limit, Snapshot
from memsafe._system.page_files import PageFiles
from memsafe._tools.doctor import examine
from memsafe._tools.doctor.facts import Facts

RAM = Limit("ram", 16 * GIB, 8 * GIB)
MANAGED = PageFiles(True, 0, 48 * GIB, 200 * GIB)


def linux(*limits, environment=None, **changes):
    machine = Snapshot(
        limits=(RAM, *limits),
        commit_limit_bytes=8 * GIB,
        commit_headroom_bytes=0,
        swap_total_bytes=0,
        shm_total_bytes=8 * GIB,
        shm_free_bytes=8 * GIB,
        open_files_limit=65536,
        usable_cpus=8,
        cuda_available=True,
    )
    return Facts(machine=replace(machine, **changes), visible_cores=8, cpus_per_rank=8, environment=environment or {})


def windows(size_gib, settings, committed_gib=9, **changes):
    commit = Limit("commit", (16 + (size_gib or 0)) * GIB, (16 + (size_gib or 0) - committed_gib) * GIB)
    size_bytes = size_gib and size_gib * GIB
    facts = linux(commit, swap_total_bytes=size_bytes, shm_total_bytes=None, open_files_limit=None, **changes)
    return replace(facts, page_files=settings)


def fixed(initial_gib, maximum_gib):
    return PageFiles(False, initial_gib * GIB, maximum_gib * GIB, 200 * GIB)


def allocator(value, name="PYTORCH_CUDA_ALLOC_CONF"):
    return linux(environment={name: value})


@pytest.mark.parametrize(
    "facts",
    [
        linux(),
        linux(Limit("cgroup", 10 * GIB, 2 * GIB)),
        linux(Limit("commit", 40 * GIB, 20 * GIB)),
        linux(gpus=(Gpu(0, None, None, None, None, None), Gpu(1, "A", None, 8 * GIB, 7 * GIB, 0))),
        linux(environment={"OMP_NUM_THREADS": "8,1", "MKL_NUM_THREADS": " 4", "PYTORCH_NO_CUDA_MEMORY_CACHING": "0"}),
        linux(environment={"PYTORCH_MPS_HIGH_WATERMARK_RATIO": "0.7"}),
        replace(linux(environment={"OMP_NUM_THREADS": "2"}), cpus_per_rank=2),
        replace(linux(), compressed_bytes=GIB),
        allocator("max_split_size_mb:128, roundup_power2_divisions:[256:1,512:2,>:8],expandable_segments:True"),
        allocator("garbage_collection_threshold:0.6,max_non_split_rounding_mb:64,a_future_option:1"),
        windows(24, fixed(24, 48)),
        windows(4, MANAGED),
        windows(None, PageFiles()),
        Facts(machine=Snapshot(limits=(RAM,))),
    ],
)
def test_a_sound_or_unknown_machine_has_no_findings(facts):
    report = examine(facts)
    assert report.findings == ()
    assert str(report).split()[-2:] == ["findings", "none"]


@pytest.mark.parametrize(
    ("facts", "code", "words", "fix"),
    [
        (windows(24, fixed(24, 48), committed_gib=34), "commit", "85% used", "--pagefile-script"),
        (linux(Limit("commit", 20 * GIB, GIB)), "commit", "8 GiB of RAM free", "For more room"),
        (linux(Limit("cgroup", 2 * GIB, 200 * MIB)), "near_limit", "200 MiB free of 2 GiB", "container's memory"),
        (linux(Limit("commit", 8 * GIB, 7 * GIB)), "strict_overcommit", "less than its 16 GiB", "overcommit_memory"),
        (windows(0, PageFiles(False, 0, 0)), "page_file", "no page file", "--pagefile-script"),
        (windows(2, fixed(2, 4)), "page_file", "has 2 GiB and may grow to 4 GiB", "--pagefile-script"),
        (windows(None, fixed(2, 2)), "page_file", "small", "--pagefile-script"),
        (windows(2, fixed(24, 48)), "page_file", "set to 24 GiB, but has 2 GiB", "Restart"),
        (windows(2, replace(MANAGED, disk_free_bytes=GIB)), "page_file", "1 GiB of disk", "Free room"),
        (windows(2, MANAGED, committed_gib=13), "page_file", "before RAM does", "initial size"),
        (replace(windows(4, MANAGED), compressed_bytes=3 * GIB), "memory_compression", "3 GiB", "Disable-MMAgent"),
        (linux(shm_total_bytes=64 * MIB, shm_free_bytes=64 * MIB), "shared_memory", "64 MiB", "--shm-size"),
        (linux(shm_total_bytes=0, shm_free_bytes=0), "shared_memory", "no /dev/shm", "--ipc=none"),
        (linux(shm_free_bytes=GIB), "shared_memory", "1 GiB free of 8 GiB", "du -ah"),
        (linux(open_files_limit=1024), "open_files", "1024", "ulimit -n"),
        (linux(process_limit=100), "process_limit", "100", "ulimit -u"),
        (linux(gpus=(Gpu(1, "A", None, 8 * GIB, GIB, 0),)), "gpu_memory", "GPU 1 has only 1 GiB", "nvidia-smi"),
        (linux(gpus=(Gpu(0, "A", None, GIB, GIB, 0),), cuda_available=False), "gpu_unused", "not built", "CUDA build"),
        (linux(environment={"OMP_NUM_THREADS": "9"}), "threads", "9 threads", "OMP_NUM_THREADS to 8"),
        (linux(environment={"MKL_NUM_THREADS": "many"}), "threads", "'many'", "MKL_NUM_THREADS to 8"),
        (linux(environment={"OMP_NUM_THREADS": "0"}), "threads", "not a positive number", "to 8"),
        (replace(linux(local_ranks=4), cpus_per_rank=2), "threads", "each of the 4 ranks has 2", "OMP_NUM_THREADS=2"),
        (allocator("expandable_segments=True"), "allocator", "option:value", "expandable_segments:True"),
        (allocator('"max_split_size_mb:128"'), "allocator", "option:value", "Write it"),
        (allocator("expandable_segments:true", "PYTORCH_ALLOC_CONF"), "allocator", "True or False", "Write it"),
        (allocator("max_split_size:128"), "allocator", "max_split_size_mb is probably meant", "Write it"),
        (allocator("max_split_size_mb:19"), "allocator", "20 or more", "Write it"),
        (allocator("garbage_collection_threshold:80"), "allocator", "between 0 and 1", "Write it"),
        (allocator("1", "PYTORCH_NO_CUDA_MEMORY_CACHING"), "allocator", "slow", "Unset"),
        (allocator("0.0", "PYTORCH_MPS_HIGH_WATERMARK_RATIO"), "allocator", "freeze", "Unset"),
        (
            linux(environment={"PYTORCH_CUDA_ALLOC_CONF": "backend:native"}, cuda_available=False),
            "allocator",
            "nothing for a CPU allocation",
            "Unset",
        ),
        (
            linux(environment={"PYTORCH_ALLOC_CONF": "backend:native", "PYTORCH_CUDA_ALLOC_CONF": "a:1"}),
            "allocator",
            "PYTORCH_ALLOC_CONF is ignored",
            "one of them",
        ),
        (
            windows(4, MANAGED, environment={"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}),
            "allocator",
            "Windows builds",
            "max_split_size_mb",
        ),
    ],
)
def test_one_fault_gives_one_finding_with_its_figures_and_fix(facts, code, words, fix):
    report = examine(facts)
    (finding,) = report.findings
    assert finding.code == code
    assert words in finding.message
    assert fix in finding.fix
    assert finding.message in str(report)
    assert finding.fix in str(report)
    assert json.loads(json.dumps(report.to_json()))["findings"] == [vars(finding)]


def test_the_report_names_the_limit_that_binds_and_the_page_files_settings():
    report = examine(windows(2, fixed(2, 4), committed_gib=13))
    document = json.loads(json.dumps(report.to_json()))
    assert (document["binding"], document["headroom_bytes"]) == ("commit", 5 * GIB)
    assert [limit["headroom_bytes"] for limit in document["limits"]] == [8 * GIB, 5 * GIB]
    assert document["page_files"]["maximum_bytes"] == 4 * GIB
    assert "commit binds" in str(report)
    assert "from 2 GiB, up to 4 GiB" in str(report)
