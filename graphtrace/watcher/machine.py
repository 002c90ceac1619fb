"""What the watcher needs to know of the process and its machine."""

import contextlib
import mmap
import os
import socket
from pathlib import Path
from typing import Any

import torch

from graphtrace.runtime.native.loader import extension

HEADROOM = 256 << 20
RANK_VARIABLES = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("SLURM_PROCID", "SLURM_NTASKS"),
)


def identity() -> dict[str, Any]:
    """Reads only local state: graphtrace issues no collective."""
    rank, world_size = 0, 1
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        rank, world_size = torch.distributed.get_rank(), torch.distributed.get_world_size()
    else:
        for names in RANK_VARIABLES:
            values = [os.environ.get(name, "") for name in names]
            if values[0].isdigit():
                rank = int(values[0])
                world_size = int(values[1]) if values[1].isdigit() else 1
                break
    return {
        "rank": rank,
        "world_size": world_size,
        "host": socket.gethostname(),
        "pid": os.getpid(),
        "job": "/".join(
            os.environ.get(name, "") for name in ("SLURM_JOB_ID", "TORCHELASTIC_RUN_ID")
        ),
        # torchrun makes this folder anew on each host, for each launch and each restart.
        "launch": os.path.dirname(os.path.dirname(os.environ.get("TORCHELASTIC_ERROR_FILE", ""))),
    }


def free_bytes(device: str) -> int:
    if device.startswith("cuda"):
        total: int = torch.cuda.get_device_properties(device).total_memory
        return total - torch.cuda.memory_allocated(device)
    meminfo = dict(line.split(":") for line in Path("/proc/meminfo").read_text().splitlines())
    free = int(meminfo["MemAvailable"].split()[0]) << 10
    # A container or a scheduler may set a limit at any level above this process.
    groups = [
        line[4:]
        for line in Path("/proc/self/cgroup").read_text().splitlines()
        if line.startswith("0::/")
    ]
    folder = Path("/sys/fs/cgroup", *groups)
    for level in (folder, *folder.parents):
        if (limit := level / "memory.max").exists() and (
            text := limit.read_text().strip()
        ).isdigit():
            usage = dict(line.split() for line in (level / "memory.stat").read_text().splitlines())
            free = min(free, int(text) - int(usage["anon"]) - int(usage["shmem"]))
    return max(free, 0)


class Headroom:
    """Address space, but no memory, set aside so that a capture has room under `ulimit -v`."""

    def __init__(self) -> None:
        self._mapping: mmap.mmap | None = None

    def take(self) -> None:
        """As much as is left: malloc may have kept some from the last capture."""
        for size in range(HEADROOM, 0, -HEADROOM // 16):
            with contextlib.suppress(OSError):
                self._mapping = mmap.mmap(-1, size, mmap.MAP_PRIVATE, prot=0)
                return

    def release(self) -> None:
        self._mapping = None


def host_bytes() -> tuple[int, int]:
    """What malloc has handed out, less traced tensors, and what is mapped beside the heap."""
    mapped, resident, *_, private, _ = _statm()
    return extension().untraced_malloc_bytes() or resident, mapped - private


def resident_bytes() -> int:
    return _statm()[1]


def _statm() -> list[int]:
    with open("/proc/self/statm", "rb", buffering=0) as file:
        return [int(pages) * mmap.PAGESIZE for pages in file.read().split()]
