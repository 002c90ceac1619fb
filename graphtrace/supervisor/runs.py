"""Which of a directory's processes belong to one run."""

from dataclasses import dataclass, field
from pathlib import Path

from graphtrace.supervisor import directory
from graphtrace.supervisor.directory import Entry, ProcessStatus

RUNS_KEPT = 5  # besides those that are still running
LONGEST_GAP_IN_FAMILY = 600  # seconds, after which the parent's pid may be another process's
LONGEST_GAP_IN_JOB = 60  # between the hosts of one job, whose clocks may differ


@dataclass
class Run:
    entries: list[Entry] = field(default_factory=list)
    start: float = float("inf")
    _ties: set[tuple[str, ...]] = field(default_factory=set)
    _launches: dict[str, str] = field(default_factory=dict)  # by host
    _ranks: set[int] = field(default_factory=set)

    def add(self, entry: Entry) -> None:
        status = entry.status
        self.entries.append(entry)
        self.start = min(self.start, status.born or status.started)
        self._ties |= {("supervisor", status.supervisor), ("family", status.host, status.family)}
        self._ranks.add(status.rank)
        if status.launch:
            self._launches[status.host] = status.launch

    def has_place_for(self, status: ProcessStatus) -> bool:
        """`status` started before all of its processes did."""
        if status.supervisor and ("supervisor", status.supervisor) in self._ties:
            return True
        if status.launch and status.host in self._launches:
            return status.launch == self._launches[status.host]
        gap = self.start - status.time
        if gap <= 0 or status.is_running():
            return True
        if status.family and ("family", status.host, status.family) in self._ties:
            return gap < LONGEST_GAP_IN_FAMILY
        newest = self.entries[0].status
        is_same_job = (status.job, status.world_size) == (newest.job, newest.world_size)
        is_peer = status.world_size > 1 and status.rank not in self._ranks
        return is_same_job and is_peer and (gap < LONGEST_GAP_IN_JOB or not status.supervisor)


def runs_of(newest_first: list[Entry]) -> list[Run]:
    """Newest first. Processes that ran at the same time are one run, whatever their ranks are."""
    runs: list[Run] = []
    for entry in newest_first:
        run = next((each for each in runs if each.has_place_for(entry.status)), None)
        if not run:
            runs.append(run := Run())
        run.add(entry)
    return runs


def remove_old_runs(folder: Path) -> None:
    """Whole runs only. The one that is starting counts among those kept."""
    runs = runs_of(directory.entries(folder)[0])
    for run in runs[RUNS_KEPT:]:
        if not any(entry.status.is_running() for entry in run.entries):
            for entry in run.entries:
                entry.remove()
