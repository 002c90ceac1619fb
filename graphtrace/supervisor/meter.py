"""Reads the kernel's figures for the job's processes, on a thread that no analysis holds up."""

import collections
import os
import threading
import time
from collections.abc import Iterator

from graphtrace.host.tree import TreeReading, Usage
from graphtrace.model import processes
from graphtrace.model.host import Resident
from graphtrace.supervisor import machine
from graphtrace.supervisor.descendants import Family, command_of

SHORTEST_WAIT, LONGEST_WAIT = 0.2, 30.0
# A reading walks page tables. After its free seconds, it takes this share of one core. Forked
# workers have their own and more, since only a reading shows what they copy.
FREE_SECONDS, FREE_SECONDS_WITH_WORKERS, SHARE_OF_A_CORE = 0.3, 1.0, 0.01
SHARE_FOR_NEWCOMERS = 0.1  # or a worker could come and go unseen
MOST_UNREAD = 1000


class Meter:
    def __init__(self, job: int) -> None:
        self._family = Family(job)
        self._names: dict[tuple[int, bool], str] = {}
        self._unread = collections.deque[TreeReading](maxlen=MOST_UNREAD)
        threading.Thread(target=self._run, daemon=True).start()

    def readings(self, until: float) -> Iterator[TreeReading]:
        while self._unread and self._unread[0].time <= until:
            yield self._unread.popleft()

    def _run(self) -> None:
        known, read_at, cost = set[int](), 0.0, 0.0
        free = {False: FREE_SECONDS, True: FREE_SECONDS_WITH_WORKERS}
        while True:
            before, members = time.thread_time(), self._members()
            own = {pid for pid, stat in members.items() if not stat.is_capture}
            share = SHARE_OF_A_CORE if own <= known else SHARE_FOR_NEWCOMERS
            has_workers = any(members[pid].is_forked for pid in own)
            is_free = free[has_workers] > 0
            is_due = is_free or time.monotonic() - read_at >= min(cost / share, LONGEST_WAIT)
            looking = time.thread_time() - before
            if is_due and (reading := self._read(members) or self._read(self._members())):
                self._unread.append(reading)
                known = own
            if is_due:
                read_at, cost = time.monotonic(), time.thread_time() - before
                free[has_workers] -= cost
            time.sleep(max(SHORTEST_WAIT, 0 if is_free else looking / SHARE_OF_A_CORE))

    def _members(self) -> dict[int, processes.Stat]:
        found = ((pid, processes.stat(pid)) for pid in self._family.living() if pid != os.getpid())
        return {pid: stat for pid, stat in found if stat and not stat.is_dead}

    def _read(self, members: dict[int, processes.Stat]) -> TreeReading | None:
        """None if a fork or an exit came in between, since that moves every share."""
        now = time.time()
        pages = {pid: its for pid in members if (its := machine.pages(pid))}
        if pages.keys() != members.keys() or self._members().keys() != members.keys():
            return None
        keys = {pid: (pid, stat.is_forked) for pid, stat in members.items()}
        self._names = {key: self._names.get(key) or command_of(key[0]) for key in keys.values()}
        found = {
            pid: Usage(self._names[keys[pid]], stat.parent, stat.is_forked, *pages[pid][:2])
            for pid, stat in members.items()
            if not stat.is_capture
        }
        # A capture's copy has taken a share of its parent's pages, which goes back to the parent.
        # The copy frees pages between the two readings, so that is exact only without workers.
        has_workers = any(each.is_forked for each in found.values())
        for pid in members.keys() - found.keys():
            if parent := found.get(members[pid].parent):
                shared = max(pages[pid].share.anonymous - pages[pid].private, 0)
                anonymous = shared if has_workers else parent.resident.anonymous
                taken = pages[pid].share._replace(anonymous=anonymous)
                sums = zip(parent.share, taken, parent.resident, strict=True)
                share = Resident(*(min(own + back, most) for own, back, most in sums))
                found[members[pid].parent] = parent._replace(share=share)
        return TreeReading(now, found) if found else None
