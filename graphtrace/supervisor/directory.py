"""The files that watched processes leave in a directory. Reading them needs no torch."""

import json
import os
import socket
import time
from pathlib import Path
from typing import Any

from graphtrace.errors import FileFormatError
from graphtrace.model.files import replacing
from graphtrace.snapshots.file import check_version

STATUS, REPORT, EVENTS = ".status.json", ".report.json", ".events.jsonl"
SNAPSHOT, DUMP = ".snapshot", ".dump.snapshot"
DUMP_REQUEST = "dump-request"
STATUS_FORMAT, STATUS_VERSION = "graphtrace-status", 1
LARGEST_JSON = 256 << 20
RUNS_KEPT = 5  # for each rank, besides those that are running
SILENCE_OF_THE_DEAD = 120  # seconds


def new_stem(rank: int) -> str:
    parts = [time.strftime("%Y%m%dT%H%M%S"), socket.gethostname(), os.getpid(), os.urandom(2).hex()]
    return "-".join(map(str, [f"rank{rank}", *parts]))


def write_json(path: Path, data: Any) -> None:
    with replacing(path) as file:
        file.write(json.dumps(data).encode())


def read_json(path: Path, name: str, newest: int) -> dict[str, Any]:
    if path.stat().st_size > LARGEST_JSON:
        raise FileFormatError(f"{path} is too large: the limit is {LARGEST_JSON >> 20} MiB")
    try:
        data: dict[str, Any] = json.loads(path.read_bytes())
        check_version(data, name, newest, path)
    except FileFormatError:
        raise
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        raise FileFormatError(f"{path} is truncated or damaged ({error})") from error
    return data


def statuses(directory: Path, prefix: str = "rank") -> tuple[list[dict[str, Any]], list[str]]:
    """Each process's status, newest first, and an error for each file that is unreadable."""
    found, errors = [], []
    for path in directory.glob(f"{prefix}*{STATUS}"):
        try:
            status = read_json(path, STATUS_FORMAT, STATUS_VERSION)
            status["stem"] = path.with_name(path.name.removesuffix(STATUS))
            found.append((-status["started"], path.name, status))
        except (FileFormatError, OSError, KeyError, TypeError) as error:
            errors.append(
                str(error)
                if isinstance(error, FileFormatError)
                else f"{path} is unreadable ({error!r})"
            )
    return [status for *_, status in sorted(found)], errors


def file_of(status: dict[str, Any], suffix: str) -> Path:
    return Path(f"{status['stem']}{suffix}")


def is_running(status: dict[str, Any]) -> bool:
    if status["finished"] or time.time() - status["time"] > SILENCE_OF_THE_DEAD:
        return False
    # Another host's or container's pids mean nothing here.
    is_ours = status["host"] == socket.gethostname() and status["pid_namespace"] == pid_namespace()
    return not is_ours or Path(f"/proc/{status['pid']}/fd/2").is_symlink()


def pid_namespace() -> int:
    return os.stat("/proc/self/ns/pid").st_ino if os.path.exists("/proc/self/ns/pid") else 0


def latest_run(newest_first: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """One process for each rank, up to the first that must be of an earlier run."""
    ranks: dict[int, dict[str, Any]] = {}
    launches: dict[str, str] = {}
    for status in newest_first:
        same_job = all(status[key] == newest_first[0][key] for key in ("job", "world_size"))
        same_launch = launches.setdefault(status["host"], status["launch"]) == status["launch"]
        if status["rank"] in ranks:
            break
        if same_job and same_launch:
            ranks[status["rank"]] = status
    return [ranks[rank] for rank in sorted(ranks)]


def remove_old_runs(directory: Path, rank: int) -> None:
    ended = [status for status in statuses(directory, f"rank{rank}-")[0] if not is_running(status)]
    for status in ended[RUNS_KEPT - 1 :]:
        for suffix in (DUMP, SNAPSHOT, EVENTS, REPORT, STATUS):
            file_of(status, suffix).unlink(missing_ok=True)
