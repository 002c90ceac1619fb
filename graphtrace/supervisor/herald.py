"""Where the supervisor's findings go: the directory, standard error, and the job's watch()."""

import contextlib
import json
import os
import queue
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from graphtrace.growth.track import Track
from graphtrace.model.messages import Orders
from graphtrace.model.verdict import Reason, Status
from graphtrace.reports import wording
from graphtrace.reports.finding import Finding
from graphtrace.reports.report import Report
from graphtrace.reports.style import printable
from graphtrace.snapshots import file as snapshot_file
from graphtrace.snapshots.heap import Heap
from graphtrace.supervisor import directory, runs
from graphtrace.supervisor.directory import Entry
from graphtrace.supervisor.inbox import Inbox
from graphtrace.supervisor.process import Watched

MOST_EVENTS = 1000
WARNING_SECONDS = 600  # before memory runs out


class Console:
    """Standard error, from a thread of its own: a full pipe must not stop the supervisor."""

    def __init__(self) -> None:
        self._texts = queue.SimpleQueue[str | None]()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def write(self, text: str) -> None:
        self._texts.put(text)

    def close(self, seconds: float = 10) -> None:
        self._texts.put(None)
        self._thread.join(seconds)

    def _run(self) -> None:
        for text in iter(self._texts.get, None):
            content = text.encode(errors="backslashreplace") if sys.stderr else b""
            with contextlib.suppress(OSError):
                while content:
                    content = content[os.write(2, content) :]


@dataclass
class Told:
    """What has been said and written of one process."""

    entry: Entry | None = None
    leaks: dict[str, Track] = field(default_factory=dict)  # by fingerprint
    warnings: set[str] = field(default_factory=set)
    events: int = 0


class Herald:
    def __init__(self, orders: Orders, inbox: Inbox) -> None:
        self.console, self.folder = Console(), Path(orders.contact.directory)
        self._inbox, self._is_watch = inbox, orders.contact.is_watch
        self._told: dict[Watched, Told] = {}
        self._announced, self._said = set[str](), set[str]()
        self._has_cleaned = False

    def say(self, message: str) -> None:
        """Once, however many processes have it to say."""
        if message in self._said:
            return
        self._said.add(message)
        if self._is_watch:
            with self._inbox.news() as news:
                news.complaints.append(message)
        else:
            self.console.write(f"graphtrace: {printable(message)}\n")

    def announce(self, process: Watched, is_over: bool, is_quiet: bool) -> None:
        """Tells of new leaks, and of verdicts that no longer hold. `is_quiet` prints nothing."""
        told, tracks = self._told.setdefault(process, Told()), process.history.heeded()
        leaks = [each for each in tracks if each.status == Status.LEAK]
        for fingerprint, old in list(told.leaks.items()):
            if not any(each.is_same(old) for each in leaks):
                now = next((each for each in tracks if each.is_same(old)), None)
                del told.leaks[fingerprint]
                self._withdraw(process, old, now, is_quiet)
        for track in leaks:
            is_known = any(track.is_same(old) for old in told.leaks.values())
            if not is_known and (is_over or track.raises_alarm):
                told.leaks[track.finding.fingerprint] = replace(track)
                self._raise_alarm(process, Finding.of(track.finding), is_quiet)
        for track in tracks if not is_over else ():
            fingerprint = track.finding.fingerprint
            if _is_about_to_exhaust(track) and fingerprint not in {*told.warnings, *told.leaks}:
                told.warnings.add(fingerprint)
                self.event(process, "warning", Finding.of(track.finding).to_dict())
                self._warn(process, f"warning: {wording.alarm(track.finding)}", is_quiet)

    def _raise_alarm(self, process: Watched, leak: Finding, is_quiet: bool) -> None:
        leak.processes = [process.status.label]
        self.event(process, "leak", leak.to_dict())
        if leak.fingerprint in self._announced:
            return
        self._announced.add(leak.fingerprint)
        if self._is_watch:
            with self._inbox.news() as news:
                news.leaks.append(json.dumps(leak.to_dict()))
        else:
            self._warn(process, f"leak: {wording.alarm(leak)}", is_quiet)

    def _withdraw(self, process: Watched, old: Track, now: Track | None, is_quiet: bool) -> None:
        finding = Finding.of(
            now.finding if now else replace(old.finding, reason_code=Reason.STOPPED)
        )
        finding.fingerprint = fingerprint = old.finding.fingerprint
        self.event(process, "withdrawn", finding.to_dict())
        if not any(fingerprint in each.leaks for each in self._told.values()):
            self._announced.discard(fingerprint)
            with self._inbox.news() as news:
                news.withdrawn.append(fingerprint)
                news.leaks = [e for e in news.leaks if json.loads(e)["fingerprint"] != fingerprint]
            self._warn(
                process, f"withdrawn: {old.finding.paths[0]}. {wording.why(finding)}", is_quiet
            )

    def _warn(self, process: Watched, message: str, is_quiet: bool) -> None:
        status = process.status
        where = f"{status.label}: " if status.is_helper or status.world_size > 1 else ""
        line = printable(f"graphtrace: {where}{message}")
        if self._is_watch:
            with self._inbox.news() as news:
                news.warnings.append(line)
        elif not is_quiet:
            self.console.write(f"{line}\n")

    def event(self, process: Watched, kind: str, fields: dict[str, Any]) -> None:
        told, status = self._told.setdefault(process, Told()), process.status
        told.events += 1
        head = {"event": kind, "time": time.time(), "rank": status.rank, "process": status.label}
        if told.events <= MOST_EVENTS:
            self._write(process, lambda entry: entry.add_event(fields | head))

    def write_status(self, process: Watched) -> None:
        self._write(process, Entry.write_status)
        if not self._has_cleaned and process.deserves_files and process.status.rank == 0:
            self._has_cleaned = True
            self._write(process, lambda _: runs.remove_old_runs(self.folder))

    def write_report(self, process: Watched, report: Report) -> None:
        self._write(
            process, lambda e: directory.write_json(e.file(directory.REPORT), report.to_dict())
        )

    def write_heap(self, process: Watched, heap: Heap, suffix: str) -> None:
        self._write(process, lambda entry: snapshot_file.write(heap, entry.file(suffix)))

    def remove(self, process: Watched) -> None:
        if entry := self._told.pop(process, Told()).entry:
            with contextlib.suppress(OSError):
                entry.remove()

    def _write(self, process: Watched, write: Callable[[Entry], object]) -> None:
        if not process.deserves_files:
            return
        told = self._told.setdefault(process, Told())
        told.entry = told.entry or Entry(
            self.folder / directory.new_stem(process.status), process.status
        )
        try:
            self.folder.mkdir(0o700, parents=True, exist_ok=True)
            write(told.entry)
        except OSError as error:
            self.say(f"cannot write to {self.folder} ({error.strerror}); still watching")


def _is_about_to_exhaust(track: Track) -> bool:
    """It has taken more than is left, and will soon take the rest."""
    seconds = track.finding.seconds_left
    if not track.is_present or track.status == Status.HOLDER or seconds is None:
        return False
    is_bounded = (
        track.evidence.bound and track.evidence.bound < 2 * track.evidence.readings[-1].items
    )
    is_most = seconds * track.cost_per_second < track.evidence.readings[-1].cost
    return seconds < WARNING_SECONDS and is_most and not is_bounded
