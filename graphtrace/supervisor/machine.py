"""The host memory that a process has and may still take, and whether the kernel killed for it."""

import contextlib
import mmap
import resource
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from graphtrace.model import processes
from graphtrace.model.host import Resident

ROOT = Path("/")
PAGE_KINDS = ("Anon", "File", "Shmem")


class Cgroup(NamedTuple):
    """The names that differ between the two versions."""

    folder: Path
    limit: str
    used: tuple[str, ...]  # in memory.stat: what cannot be reclaimed
    events: str


def cgroups(pid: int, root: Path = ROOT) -> Iterator[Cgroup]:
    """From the process's own outwards: a container or a scheduler may set a limit at any level."""
    for line in _read(root / f"proc/{pid}/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        is_v1 = "memory" in controllers.split(",")
        if is_v1 or not controllers:
            top = root / ("sys/fs/cgroup/memory" if is_v1 else "sys/fs/cgroup")
            names = (
                ("memory.limit_in_bytes", ("total_rss", "total_shmem"), "memory.oom_control")
                if is_v1
                else ("memory.max", ("anon", "shmem"), "memory.events")
            )
            inner = Path(path.lstrip("/"))
            yield from (Cgroup(top / level, *names) for level in (inner, *inner.parents))


def free_bytes(pid: int, root: Path = ROOT) -> int | None:
    room = [_figures(root / "proc/meminfo").get("MemAvailable:", -1) << 10]
    for group in cgroups(pid, root):
        if (limit := _read(group.folder / group.limit).strip()).isdigit():
            used = _figures(group.folder / "memory.stat")
            room.append(max(int(limit) - sum(used.get(name, 0) for name in group.used), 0))
    with contextlib.suppress(OSError, IndexError):
        most = resource.prlimit(pid, resource.RLIMIT_AS)[0]
        room.append(max(most - _pages(pid)[0], 0) if most != resource.RLIM_INFINITY else -1)
    return min((each for each in room if each >= 0), default=None)


class Pages(NamedTuple):
    resident: Resident
    share: Resident
    private: int  # written, and no other process's


def pages(pid: int, root: Path = ROOT) -> Pages | None:
    """Where the kernel will not give shares, as for another user's process, pages count in full."""
    status, shares = (_figures(root / f"proc/{pid}/{name}") for name in ("status", "smaps_rollup"))
    if "RssAnon:" not in status:
        return None
    resident = Resident(*(status.get(f"Rss{kind}:", 0) << 10 for kind in PAGE_KINDS))
    if "Pss_Anon:" not in shares:
        return Pages(resident, resident, resident.anonymous)
    share = Resident(*(shares[f"Pss_{kind}:"] << 10 for kind in PAGE_KINDS))
    # From the same walk as the shares: the counter is of a moment earlier.
    resident = resident._replace(anonymous=shares["Anonymous:"] << 10)
    return Pages(resident, share, shares["Private_Dirty:"] << 10)


def shm_bytes() -> int:
    with contextlib.suppress(OSError):
        return shutil.disk_usage("/dev/shm").total
    return 0


class MemoryKills:
    """Counts them in the job's own cgroup where that is possible, and else on the whole machine."""

    def __init__(self, pid: int, root: Path = ROOT) -> None:
        files = [each.folder / each.events for each in cgroups(pid, root)]
        self._file = next((f for f in files if "oom_kill" in _figures(f)), root / "proc/vmstat")
        self._count, self._latest = self._read(), float("-inf")

    def _read(self) -> int:
        return _figures(self._file).get("oom_kill", 0)

    def happened_within(self, seconds: float, now: float) -> bool:
        """Call it often, since it dates a kill by the call that first sees it."""
        if (count := self._read()) > self._count:
            self._count, self._latest = count, now
        return now - self._latest <= seconds


def _pages(pid: int) -> list[int]:
    return [int(pages) * mmap.PAGESIZE for pages in processes.read(pid, "statm").split()]


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="surrogateescape")
    except OSError:
        return ""


def _figures(path: Path) -> dict[str, int]:
    rows = (line.split() for line in _read(path).splitlines())
    return {row[0]: int(row[1]) for row in rows if len(row) > 1 and row[1].isdigit()}
