"""All that is known of one watched process."""

import os
import socket
import time
from dataclasses import dataclass, replace

from graphtrace.explain import breakdown, copied
from graphtrace.explain.diagnosis import Diagnosis
from graphtrace.growth.history import History
from graphtrace.growth.ignore import Ignore
from graphtrace.growth.suspect import Look
from graphtrace.growth.track import Track
from graphtrace.host.tree import Copied, Member
from graphtrace.model import processes
from graphtrace.model.authors import Author
from graphtrace.model.evidence import Setting
from graphtrace.model.finding import FindingRecord
from graphtrace.model.host import HOST
from graphtrace.model.messages import Ending, Facts, Occasion, Orders
from graphtrace.model.peak import Peak, peak_order
from graphtrace.model.report import Caught, OutOfMemory, ReportRecord, Sample
from graphtrace.model.series import Point, Series
from graphtrace.model.verdict import Reason, Status
from graphtrace.peak.breakdown import by_category
from graphtrace.reports.report import Report
from graphtrace.shortage import inquiry
from graphtrace.shortage.scene import Shapes, input_shapes
from graphtrace.snapshots import decode
from graphtrace.snapshots.heap import Heap
from graphtrace.snapshots.peaks import read_peak
from graphtrace.snapshots.wire import Message
from graphtrace.source.sources import Sources
from graphtrace.source.texts import Texts
from graphtrace.supervisor import descendants, machine, merge
from graphtrace.supervisor.directory import ProcessStatus
from graphtrace.supervisor.identity import role_of
from graphtrace.supervisor.pace import Pace, Suspicion

HOLDERS_IN_FILES, MOST_SHAPES = 20, 1000
LINES_IN_STATUS, POINTS_IN_STATUS = 40, 128
SECONDS_FROM_FAILURE_TO_END, FEW_ALLOCATIONS = 10, 64
LAST_OCCASIONS = (Occasion.END, Occasion.TERMINATED)


@dataclass(eq=False)
class View:
    """What one capture showed, without the capture."""

    report: ReportRecord[FindingRecord]
    live: int
    failure: int = 0  # which failed allocation it explains, counting from 1
    shortage: OutOfMemory | None = None


class Watched:
    def __init__(
        self, pid: int, stat: processes.Stat | None, first: Facts, orders: Orders, member: Member
    ) -> None:
        self.pid, self.stat, self.facts = pid, stat, first
        self.pace, self.history = Pace(first), History(Ignore(orders.ignore))
        self.member, self.copied = member, Copied(0, 0)
        self._copied_from: list[FindingRecord] = []  # what its forked children would copy
        self.has_failed = False  # by its exit code, or by its job's
        self.gap = ""  # why it was not watched to its end
        self._is_job = pid == orders.job
        self._fallback_name = "the main process" if self._is_job else f"process {pid}"
        if not self._is_job and (command := descendants.command_of(pid).partition(" ")[2]):
            self._fallback_name += f" ({command})"
        born = stat.started if stat else first.time
        self._texts = Texts(born)
        self._latest: View | None = None
        self._fullest: View | None = None
        self._at_failure: View | None = None
        self._at_largest_failures: list[View] = []  # two, since the largest may be the fatal one
        self._shapes: Shapes = {}
        self._reserved = Series()
        self.status = ProcessStatus(
            *(0, 1, socket.gethostname(), pid, "", "", processes.pid_namespace()),
            started=first.time,
            time=first.time,
            supervisor=orders.contact.address,
            family=orders.family,
            born=born if orders.is_first_watch else None,
        )

    @property
    def has_captures(self) -> bool:
        return self._latest is not None

    @property
    def deserves_files(self) -> bool:
        """A job may start thousands of helpers that never hold a tensor."""
        status = self.status
        is_rank = status.world_size > 1 and not status.is_helper
        return (
            self._is_job
            or is_rank
            or self.has_captures
            or (status.step > 0 and not status.is_helper)
        )

    def hear(self, facts: Facts, opening: Message) -> None:
        self.facts, status = facts, self.status
        role = role_of(facts.identity, facts.is_forked, self._fallback_name)
        vars(status).update(role._asdict())
        status.time, status.step, self.member.name = facts.time, facts.step, status.label
        status.captures, status.seconds_capturing = facts.pauses.count, facts.pauses.seconds
        status.longest_pause = facts.pauses.longest
        if facts.reserved:
            self._reserved.add(Point(facts.time, facts.step, facts.reserved))
            status.reserved = self._reserved.points
        status.limit = sum(each.limit for each in facts.rooms.values()) or status.limit
        if facts.fault:
            self.gap = f"tracing turned itself off after an internal error: {facts.fault}"
        if "sites.serial" in opening:
            self._hear_lines(opening)

    def _hear_lines(self, message: Message) -> None:
        sites, status = decode.read_sites(message), self.status
        self.pace.listed_sites(len(sites.rows.op), time.time())
        decode.note_first_sightings(message, sites, self._texts)
        for file in set(sites.frames.file[sites.frames.author == Author.USER].tolist()):
            self._texts.of(sites.strings[file])  # before anyone edits it
        status.live_bytes_by_phase = phases = sites.by_device_and_phase()
        status.live_bytes = {device: sum(sizes.values()) for device, sizes in phases.items()}
        sizes = sites.rows.live_bytes
        status.by_line = breakdown.by_line(sites, sizes, Sources(self._texts), LINES_IN_STATUS)
        self._set_timeline(decode.read_timeline(message))
        self._set_peak(read_peak(message, sites, Sources(self._texts)))

    def _set_peak(self, peak: Peak | None) -> None:
        """A capture may be judged after a later status has come."""
        known = filter(None, (peak, self.status.peak))
        self.status.peak = max(known, key=lambda p: peak_order(p.device, p.bytes), default=None)

    def _set_timeline(self, timeline: list[Sample]) -> None:
        self.status.timeline = timeline[:: -max(1, len(timeline) // POINTS_IN_STATUS)][::-1]

    def inherit(self, parent: "Watched") -> None:
        """Before a forked child's first capture: what its parent has is not its growth."""
        for ledger in parent.history.host_ledgers[-1:]:
            start = replace(ledger, time=self.status.started, step=self.facts.step)
            self.history.inherited_host = start
            self.member.examined(ledger.figures, {})

    def analyse(self, facts: Facts, message: Message) -> Heap | None:
        """Returns the heap, if it is now the one that the report describes."""
        heap = decode.read_heap(message, self._texts, [facts.cuda_note] if facts.cuda_note else [])
        now, history = Diagnosis(heap), self.history
        history.observe(
            now,
            Look(
                Setting.WATCHED,
                is_last=facts.occasion in (*LAST_OCCASIONS, Occasion.FRAME_EXIT),
                oldest_run=facts.oldest_run,
                inherited_clock=facts.inherited_clock,
                device_bytes={name: room.total for name, room in facts.rooms.items()},
            ),
        )
        if now.host:
            self.member.examined(now.host.figures, now.host.paths_by_cause)
            found = [] if facts.identity.worker >= 0 else copied.candidates(now.host)
            self._copied_from = max(found, self._copied_from, key=lambda e: sum(f.bytes for f in e))
        present = [each for each in history.heeded() if each.is_present]
        for track in present:
            if track.status != Status.HOLDER and track.has_steady_rate:
                track.finding.seconds_left = self._seconds_left(track, heap, facts)
        self.pace.suspect(_suspicion(present), facts.time)

        view = self._latest = View(now.report(HOLDERS_IN_FILES), int(heap.weight.sum()))
        for holder in view.report.holders:
            _ = holder.explanation  # now, or it would keep its whole capture alive
        self._set_timeline(heap.moment.timeline)
        self._set_peak(heap.moment.peak)
        self._note_failure(now, facts, view, present)
        # An error that the job goes on from says nothing of how it usually is.
        if facts.occasion == Occasion.OUT_OF_MEMORY:
            return heap
        if self._at_failure not in (None, view) and self._has_died_of_failure(False):
            return None
        # Memory goes with a function's locals, and the report is about the job while it ran.
        if self._fullest and self._fullest.live > 2 * view.live and facts.occasion != Occasion.DUMP:
            return None
        self._fullest, view.report.by_category = view, by_category(now)
        return heap

    def _note_failure(self, now: Diagnosis, facts: Facts, view: View, tracks: list[Track]) -> None:
        failure = facts.failure
        if not failure or not (
            facts.occasion == Occasion.OUT_OF_MEMORY or self._has_died_of_failure(True)
        ):
            self._shapes |= input_shapes(now) if len(self._shapes) < MOST_SHAPES else {}
        elif failure.count != (self._at_failure or view).failure:
            view.shortage = inquiry.explain(now, facts, inquiry.Past(tracks, self._shapes))
            view.failure, self._at_failure = failure.count, view
            self._at_largest_failures.append(view)
            self._at_largest_failures.sort(key=lambda e: -e.shortage.requested if e.shortage else 0)
            del self._at_largest_failures[2:]

    def _seconds_left(self, track: Track, heap: Heap, facts: Facts) -> float | None:
        if track.device in ("cpu", HOST):
            free = machine.free_bytes(self.pid) or machine.free_bytes(os.getpid())
        else:
            room = facts.rooms.get(track.device)
            free = room.limit - room.allocated if room else None
        if free is None or track.cost_per_second <= 0:
            return None
        # The job fails at a step's peak, and not between steps.
        recent = heap.moment.timeline[-decode.RECENT_POINTS :]
        headroom = max((each.peak - each.live for each in recent), default=0)
        if recent:
            headroom -= max(min(facts.live - recent[-1].live, headroom), 0)
        is_peak_there = track.device not in ("cpu", HOST) or not facts.rooms
        return max(free - headroom * is_peak_there, 0) / track.cost_per_second

    def _has_died_of_failure(self, has_failed: bool) -> bool:
        """A worker's error is often caught, and sent to its parent or made an exit code."""
        facts, failure = self.facts, self.facts.failure
        if not failure or facts.ending in (Ending.OTHER_ERROR, Ending.NO_SHARED_MEMORY):
            return False
        is_last = (
            failure.step == facts.step and facts.time - failure.time < SECONDS_FROM_FAILURE_TO_END
        )
        went_on = facts.clock - failure.clock > FEW_ALLOCATIONS
        return facts.ending == Ending.OUT_OF_MEMORY or (
            has_failed and facts.occasion in LAST_OCCASIONS and is_last and not went_on
        )

    def report(self) -> Report:
        count = self.facts.failure.count if self.facts.failure else 0
        is_fatal, failed = self._has_died_of_failure(self.has_failed), self._at_failure
        failed = failed if is_fatal and failed and failed.failure == count else None
        view = failed or self._fullest or self._latest
        record = self.history.with_verdicts(view.report if view else ReportRecord())
        record.timeline, record.host = [], None  # the status has them
        record.growing += self.history.unless_ignored(copied.blamed(self._copied_from, self.copied))
        record.unwatched = [f"{self.status.label}, since {self.gap}"] if self.gap else []
        if caught := count - is_fatal:
            largest = (e.shortage for e in self._at_largest_failures if e.failure <= caught)
            record.caught = Caught(caught, next(largest, None))
        if failed:
            record.out_of_memory = failed.shortage
            record.leaks = [replace(each, seconds_left=None) for each in record.leaks]
            record.growing = [replace(each, seconds_left=None) for each in record.growing]
        return Report.of(
            record, merge.measured(self.status.step, self.status.time - self.status.started)
        )


def _suspicion(tracks: list[Track]) -> Suspicion:
    undecided = (Reason.AWAITS_BACKWARD, Reason.OCCASIONAL)
    open_ones = [t for t in tracks if t.status == Status.LEAK or t.finding.reason_code in undecided]
    return Suspicion(
        is_open=any(each.finding.reason_code != Reason.OCCASIONAL for each in open_ones),
        needs_reads=any(each.evidence.data for each in open_ones),
    )
