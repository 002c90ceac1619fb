"""The files that watched processes leave in a directory."""

import json
import os
import socket
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from graphtrace.errors import FileFormatError
from graphtrace.model import processes
from graphtrace.model.files import replacing
from graphtrace.model.host import Host
from graphtrace.model.peak import Peak
from graphtrace.model.places import LineTotal
from graphtrace.model.records import from_json, to_json
from graphtrace.model.report import Sample
from graphtrace.model.series import Point
from graphtrace.reports import report as report_format
from graphtrace.reports.report import Report
from graphtrace.snapshots.file import check_version

STATUS, REPORT, EVENTS = ".status.json", ".report.json", ".events.jsonl"
SNAPSHOT, DUMP = ".snapshot", ".dump.snapshot"
DUMP_REQUEST = "dump-request"
STATUS_FORMAT, STATUS_VERSION = "graphtrace-status", 1
LARGEST_JSON = 256 << 20
SILENCE_OF_THE_DEAD = 120  # seconds


@dataclass
class ProcessStatus:
    """docs/files.md describes the file."""

    rank: int
    world_size: int
    host: str
    pid: int
    job: str
    launch: str
    pid_namespace: int
    started: float
    time: float
    finished: bool = False
    step: int = 0
    captures: int = 0
    seconds_capturing: float = 0.0
    dump: str = ""
    live_bytes: dict[str, int] = field(default_factory=dict)
    live_bytes_by_phase: dict[str, dict[str, int]] = field(default_factory=dict)
    by_line: list[LineTotal] = field(default_factory=list)
    timeline: list[Sample] = field(default_factory=list)
    reserved: list[Point] = field(default_factory=list)
    limit: int = 0
    name: str = ""
    is_helper: bool = False  # such as a DataLoader's worker, which is no rank of its own
    supervisor: str = ""
    family: str = ""  # its parent, if multiprocessing started it
    born: float | None = None  # the process's start, for its first watch
    longest_pause: float = 0.0
    peak: Peak | None = None
    host_memory: Host | None = None  # of all the processes that its supervisor watches
    killed_for_memory: bool = False
    unwatched: list[str] = field(default_factory=list)

    @property
    def label(self) -> str:
        return self.name or f"rank {self.rank}"

    def is_running(self) -> bool:
        if self.finished or time.time() - self.time > SILENCE_OF_THE_DEAD:
            return False
        # Another host's or container's pids mean nothing here.
        is_ours = (self.host, self.pid_namespace) == (
            socket.gethostname(),
            processes.pid_namespace(),
        )
        return not is_ours or processes.is_alive(self.pid, processes.stat(self.pid))


@dataclass
class Entry:
    """One process's files."""

    stem: Path
    status: ProcessStatus

    def file(self, suffix: str) -> Path:
        return Path(f"{self.stem}{suffix}")

    def write_status(self) -> None:
        head = {"format": STATUS_FORMAT, "version": STATUS_VERSION}
        write_json(self.file(STATUS), head | to_json(self.status))

    def add_event(self, event: dict[str, Any]) -> None:
        with open(self.file(EVENTS), "a", opener=lambda p, f: os.open(p, f, 0o600)) as file:
            file.write(json.dumps(event) + "\n")

    def remove(self) -> None:
        for suffix in (DUMP, SNAPSHOT, EVENTS, REPORT, STATUS):
            self.file(suffix).unlink(missing_ok=True)


def new_stem(status: ProcessStatus) -> str:
    parts = [time.strftime("%Y%m%dT%H%M%S"), status.host, status.pid, os.urandom(2).hex()]
    return "-".join(map(str, [f"rank{status.rank}", *parts]))


def write_json(path: Path, data: Any) -> None:
    with replacing(path) as file:
        file.write(json.dumps(data).encode())


def _read_json(path: Path, name: str, newest: int) -> dict[str, Any]:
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


def read_report(path: Path) -> Report:
    data = _read_json(path, report_format.FORMAT, report_format.VERSION)
    try:
        return Report.from_dict(data)
    except (LookupError, TypeError, ValueError) as error:
        raise FileFormatError(f"{path} is damaged ({error!r})") from error


def entries(folder: Path) -> tuple[list[Entry], list[str]]:
    """Newest first, and an error for each status that is unreadable."""
    found, errors = [], []
    for path in folder.glob(f"rank*{STATUS}"):
        try:
            status = from_json(ProcessStatus, _read_json(path, STATUS_FORMAT, STATUS_VERSION))
            found.append(Entry(path.with_name(path.name.removesuffix(STATUS)), status))
        except FileFormatError as error:
            errors.append(str(error))
        except (OSError, LookupError, TypeError, ValueError) as error:
            errors.append(f"{path} is unreadable ({error!r})")
    return sorted(found, key=lambda each: (-each.status.started, each.stem)), errors


def dump_request(folder: Path) -> str:
    try:
        with open(folder / DUMP_REQUEST, errors="replace") as file:
            return file.read(64)
    except OSError:
        return ""
