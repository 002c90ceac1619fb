"""The job's processes, and those of them that have loaded torch and not attached themselves."""

import os
import re
import shlex
import time

from graphtrace.model import processes

LONGEST_COMMAND, SECONDS_TO_EXEC = 80, 0.5
MULTIPROCESSING = re.compile(r"\bfrom (multiprocessing\.\w+) import ")


def command_of(pid: int) -> str:
    first, *others = os.fsdecode(processes.read(pid, "cmdline")).rstrip("\0").split("\0")
    if helper := MULTIPROCESSING.search(" ".join(others)):
        return f"{os.path.basename(first)} {helper[1]}"
    # Other arguments may be secrets.
    words = [each for each in others if each in ("-I", "-E", "-S", "-c") or each.endswith(".py")]
    return shlex.join(map(os.path.basename, [first, *words[:3]]))[:LONGEST_COMMAND]


class Family:
    """A process and its descendants. One stays in it when its parent ends."""

    def __init__(self, head: int) -> None:
        self._is_ours = {head: True}  # for each live process of the machine

    def living(self) -> set[int]:
        live = {int(name) for name in os.listdir("/proc") if name.isdigit()}
        self._is_ours = {pid: ours for pid, ours in self._is_ours.items() if pid in live}
        parents = {
            pid: stat.parent for pid in live - self._is_ours.keys() if (stat := processes.stat(pid))
        }
        for pid in parents:
            line = [pid]
            while (
                line[-1] in parents and line[-1] not in self._is_ours and len(line) <= len(parents)
            ):
                line.append(parents[line[-1]])
            self._is_ours |= dict.fromkeys(line[:-1], self._is_ours.get(line[-1], False))
        return {pid for pid, ours in self._is_ours.items() if ours}


class Descendants:
    def __init__(self, job: int) -> None:
        self._family = Family(job)
        self._accounted = set[int]()
        self._unwatched: dict[int, str] = {}
        self._first_seen: dict[int, float] = {}  # with torch and without us

    def account_for(self, pid: int) -> None:
        self._accounted.add(pid)
        self._unwatched.pop(pid, None)

    @property
    def unwatched(self) -> list[str]:
        why = "loaded torch without attaching: its Python is too old, or ignores PYTHONPATH"
        return [f"process {pid} ({command}) {why}" for pid, command in self._unwatched.items()]

    def scan(self) -> None:
        live, now = self._family.living(), time.monotonic()
        self._accounted &= live
        self._first_seen = {pid: at for pid, at in self._first_seen.items() if pid in live}
        for pid in live - self._accounted:
            maps = processes.read(pid, "maps")
            # A forked child has our extension, and speaks up once it has something to tell.
            if b"/libtorch_cpu" not in maps or b"/extension.so" in maps:
                continue
            # A child that is forked while torch is imported looks the same, until its exec().
            if now - self._first_seen.setdefault(pid, now) >= SECONDS_TO_EXEC:
                self._accounted.add(pid)
                self._unwatched[pid] = command_of(pid)
