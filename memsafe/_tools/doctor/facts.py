"""What the checks take, and what they give."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field

from memsafe._system import Snapshot, cpus_per_rank, snapshot
from memsafe._system.compression import compressed_bytes
from memsafe._system.cores import visible_cores
from memsafe._system.page_files import PageFiles, page_files

THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
ALLOCATOR_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF", "PYTORCH_ALLOC_CONF")
"""In the order in which torch looks for them. It reads only the first that is set."""
NO_CACHING, MPS_LIMIT = "PYTORCH_NO_CUDA_MEMORY_CACHING", "PYTORCH_MPS_HIGH_WATERMARK_RATIO"
_VARIABLES = (*THREAD_VARIABLES, *ALLOCATOR_VARIABLES, NO_CACHING, MPS_LIMIT)


@dataclass(frozen=True, kw_only=True)
class Facts:
    machine: Snapshot
    page_files: PageFiles | None = None
    """Only Windows has them."""
    compressed_bytes: int | None = None
    visible_cores: int = 1
    cpus_per_rank: int = 1
    environment: Mapping[str, str] = field(default_factory=dict)
    """Only the variables that the checks read, since people paste the report in public."""


@dataclass(frozen=True)
class Finding:
    code: str
    """The check that found it. It stays the same when the words change."""
    message: str
    fix: str


def read_facts() -> Facts:
    machine = snapshot()
    return Facts(
        machine=machine,
        page_files=page_files(machine.ram_total_bytes),
        compressed_bytes=compressed_bytes(),
        visible_cores=visible_cores(),
        cpus_per_rank=cpus_per_rank(),
        environment={name: os.environ[name] for name in _VARIABLES if os.environ.get(name)},
    )
