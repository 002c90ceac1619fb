"""Follows each growing holder from capture to capture, and keeps the judge's latest word on it."""

from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple

from graphtrace.advice.case import Cycle
from graphtrace.explain.diagnosis import MOST_HOLDERS, Diagnosis
from graphtrace.growth import host
from graphtrace.growth.ignore import Ignore
from graphtrace.growth.judge import judge
from graphtrace.growth.suspect import Look, Suspect
from graphtrace.growth.track import Track
from graphtrace.heap.holdings import joined
from graphtrace.heap.host import HostLedger
from graphtrace.heap.ledger import Growth, Ledger
from graphtrace.model.evidence import Evidence, Fate, Setting
from graphtrace.model.finding import FindingRecord, size_order
from graphtrace.model.host import HOST
from graphtrace.model.paths import Path
from graphtrace.model.report import ReportRecord
from graphtrace.model.verdict import Reason, Status
from graphtrace.snapshots.schema import SEQUENCE_BITS, Flag

MOST_LEDGERS, MOST_TRACKS = 12, 200
SMALLEST_LISTED = 256 << 10  # of what merely grows
# Once a holder has been emptied, it has to outgrow its size before that by this much to be a leak.
REGROWTH = 8


class History:
    def __init__(self, ignore: Ignore | None = None) -> None:
        self.tracks: list[Track] = []
        self.inherited_host: HostLedger | None = None  # what a forked child started with
        self._ledgers: list[Ledger] = []
        self._ignore = ignore or Ignore()

    def remember(self, ledger: Ledger) -> None:
        self._ledgers.append(ledger)
        del self._ledgers[1 : -MOST_LEDGERS + 1]

    def observe(self, now: Diagnosis, look: Look) -> None:
        growth = Growth([*self._ledgers, now.ledger])
        followed = {shape for track in self.tracks for shape in track.shapes}
        suspects = [
            Suspect(now.facts, holding, growth, look)
            for holding in now.holdings_under(growth)
            if growth.grows(*holding.shapes)
            or growth.is_new(*holding.shapes)
            or followed.intersection(holding.shapes)
        ]
        suspects = [
            each
            for each in suspects
            if each.is_worth_a_look() and not any(_is_remains_of(old, each) for old in self.tracks)
        ]
        judged = [Judged(each, *self._evidence(each, now)) for each in suspects]
        fresh = [_track(*each) for each in _one_for_each_cause(judged, now, growth)]
        fresh += self._host_tracks(now, look, fresh)
        left = [
            each
            for each in self.tracks
            if not _has_moved(each, suspects) and _outlives(each, fresh, now, look)
        ]
        # What is left of an emptied leak says nothing new.
        fresh = [
            each
            for each in fresh
            if each.status == Status.LEAK or not any(each.is_same(old) for old in left)
        ]
        ranked = sorted(
            [*fresh, *left], key=lambda each: (each.status != Status.LEAK, size_order(each.finding))
        )
        self.tracks = ranked[:MOST_TRACKS]
        self.remember(now.ledger)

    def _host_tracks(self, now: Diagnosis, look: Look, of_tensors: list[Track]) -> list[Track]:
        if not now.host:
            return []
        earlier, clock = self.host_ledgers, now.ledger.clock
        # Where one container piles up both, the larger part says it all.
        found = [
            each
            for each in host.tracks(now.host, earlier, look, clock)
            if not any(_outweighs(other, each) for other in of_tensors)
        ]
        # The size of a graph's nodes, and of a tensor's own objects, is only an estimate.
        if not any(each.status == Status.LEAK for each in (*of_tensors, *found)):
            found += filter(None, [host.native_track([*earlier, now.host.ledger], look, clock)])
        return found

    @property
    def host_ledgers(self) -> list[HostLedger]:
        own = [each.host for each in self._ledgers]
        return [each for each in (self.inherited_host, *own) if each]

    def end(self) -> None:
        """The job has ended with nothing changed since the last capture."""
        for track in self.tracks:
            if track.evidence.fate == Fate.ALIVE:
                track.revise(replace(track.evidence, fate=Fate.LAST_SEEN))

    def heeded(self) -> list[Track]:
        return [each for each in self.tracks if not self._ignore.covers(each.finding.paths)]

    def unless_ignored(self, findings: list[FindingRecord]) -> list[FindingRecord]:
        return [each for each in findings if not self._ignore.covers(each.paths)]

    def report(
        self, now: Diagnosis, most_holders: int = MOST_HOLDERS
    ) -> ReportRecord[FindingRecord]:
        host_section = now.host_section(each.figures for each in self.host_ledgers[:1])
        return replace(self.with_verdicts(now.report(most_holders)), host=host_section)

    def with_verdicts(self, report: ReportRecord[FindingRecord]) -> ReportRecord[FindingRecord]:
        heeded = self.heeded()
        present = {path: t for t in self.tracks if t.is_present for path in t.finding.paths[:1]}

        def judged(holder: FindingRecord) -> FindingRecord:
            track = present.get(holder.paths[0])
            return replace(holder, reason_code=track.finding.reason_code) if track else holder

        def having(status: Status) -> list[FindingRecord]:
            found = [each.finding for each in heeded if each.status == status and _matters(each)]
            return sorted(found, key=size_order)

        return replace(
            report,
            leaks=having(Status.LEAK),
            growing=having(Status.GROWING),
            holders=list(map(judged, report.holders)),
            ignored=sum(map(_matters, self.tracks)) - sum(map(_matters, heeded)),
        )

    def _evidence(self, suspect: Suspect, now: Diagnosis) -> tuple[Evidence, int]:
        """And its cost when it was last seen to have been emptied."""
        shapes, oldest = set(suspect.subject.holding.shapes), suspect.oldest_clock
        earlier = [
            each
            for each in self.tracks
            if shapes.intersection(each.shapes)
            or (each.sites & suspect.sites and not _is_in(each, now))
        ]
        seen_at = max([*suspect.clocks[:-1], *(each.clock for each in earlier)], default=None)
        cost = suspect.readings[-1].cost
        emptied_at = max((each.emptied_at_cost for each in earlier), default=0)
        if oldest is not None and seen_at is not None and oldest > seen_at:
            emptied_at = max(emptied_at, cost)
        return suspect.evidence(has_dropped_items=cost < REGROWTH * emptied_at), emptied_at


class Judged(NamedTuple):
    suspect: Suspect
    evidence: Evidence
    emptied_at_cost: int


def _one_for_each_cause(judged: list[Judged], now: Diagnosis, growth: Growth) -> list[Judged]:
    """Joins the holders that one statement adds to, and leaves out those that do not grow."""
    causes: dict[object, list[Judged]] = defaultdict(list)
    for each in sorted(judged, key=lambda each: -each.evidence.readings[-1].cost):
        if (reason := judge(each.evidence)) != Reason.NO_GROWTH:
            kept = each.suspect.subject.kept
            causes[
                reason, (kept.file, kept.store.line, kept.store.target) if kept else id(each)
            ].append(each)
    found = []
    for first, *others in causes.values():
        if others:
            holding = joined(now.paths, [each.suspect.subject.holding for each in (first, *others)])
            whole = Suspect(now.facts, holding, growth, first.suspect.look)
            evidence = replace(first.evidence, readings=whole.readings)
            first = Judged(whole, evidence, first.emptied_at_cost)
        found.append(first)
    return found


def _track(suspect: Suspect, evidence: Evidence, emptied_at_cost: int) -> Track:
    reason, clock = judge(evidence), suspect.clocks[-1]
    may_leak = reason in (Reason.AWAITS_BACKWARD, Reason.ONE_PASS)
    finding = suspect.finding(Reason.GRAPHS_UNUSED if may_leak else reason)
    track = Track(
        suspect.subject.holding.shapes,
        suspect.sites,
        evidence,
        finding,
        finding.explanation,
        finding.status == Status.LEAK,
        clock,
        suspect.device,
        suspect.cost_per_second(finding),
        suspect.middle_node,
        suspect.subject.frame is not None,
        suspect.subject.passes_through(Flag.THREAD_LOCAL),
        clock - (suspect.oldest_clock or 0),
        emptied_at_cost,
    )
    track.revise(evidence)
    track.is_lent = track.status == Status.LEAK and suspect.subject.is_lent
    return track


def _is_remains_of(old: Track, suspect: Suspect) -> bool:
    """A trainer that has returned leaves its model as garbage, with all that had leaked into it."""
    is_garbage = suspect.subject.cycle == Cycle.GARBAGE
    return is_garbage and old.ends_unseen and bool(old.sites & suspect.sites)


def _has_moved(old: Track, suspects: list[Suspect]) -> bool:
    """Its very items are still there, under this name or another, and have been judged anew."""
    return any(
        each.sites & old.sites
        and each.oldest_clock is not None
        and each.oldest_clock <= old.clock
        and each.oldest_clock >= old.clock - old.clock_span
        for each in suspects
    )


def _outlives(old: Track, fresh: list[Track], now: Diagnosis, look: Look) -> bool:
    """Revises a verdict that this capture has not renewed, and says whether to keep it."""
    successors = [each for each in fresh if each.is_same(old)]
    if any(e.status == Status.LEAK or not e.evidence.has_dropped_items for e in successors):
        return False
    evidence, graphs = old.evidence, old.evidence.graphs
    if graphs and old.is_present and _is_at_or_before(look.oldest_run, old.middle_node):
        evidence = replace(evidence, graphs=replace(graphs, ran_later=True))
    has_returned = old.is_local and evidence.fate == Fate.LAST_SEEN and not _is_in(old, now)
    if old.is_lent:  # the end of the function that names it says nothing
        was_dropped = old.ends_unseen and not successors and not _is_in(old, now)
        has_returned = was_dropped and evidence.fate != Fate.GONE
        evidence = replace(evidence, fate=Fate.LAST_SEEN)
    has_gone_on = now.ledger.clock - old.clock > old.clock_span
    # Python ends a pool's threads before the last capture, and their variables go with them.
    if old.is_thread_local and old.is_present and look.is_last and not _is_in(old, now):
        evidence = replace(evidence, fate=Fate.LAST_SEEN)
    elif not has_returned or (graphs and has_gone_on):
        evidence = replace(evidence, fate=Fate.GONE)
        old.emptied_at_cost = max(old.emptied_at_cost, evidence.readings[-1].cost)
    old.is_present = False
    old.revise(evidence)
    return old.status == Status.LEAK or not successors


def _outweighs(of_tensors: Track, of_host: Track) -> bool:
    (path,) = of_host.shapes
    is_inside = any(
        path.covers(Path(each.root, each.hops[: len(path.hops)])) for each in of_tensors.shapes
    )
    return is_inside and of_tensors.evidence.readings[-1].cost >= of_host.finding.held_bytes


def _is_in(track: Track, now: Diagnosis) -> bool:
    if track.device == HOST:
        return bool(now.host and any(e.items_path in track.shapes for e in now.host.all))
    return any(now.ledger.amount(shape).items for shape in track.shapes)


def _is_at_or_before(node: int, other: int) -> bool:
    return bool(node) and node >> SEQUENCE_BITS == other >> SEQUENCE_BITS and node <= other


def _matters(track: Track) -> bool:
    if track.status != Status.GROWING:
        return track.status == Status.LEAK
    is_over = not track.is_present and track.finding.reason_code != Reason.ENDS_IN_RESULT
    is_listed = track.evidence.readings[-1].cost >= SMALLEST_LISTED
    return track.evidence.setting != Setting.WATCHED or (
        is_listed and not (is_over and track.is_local)
    )
