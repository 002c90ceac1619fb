"""Follows each growing holder from capture to capture, and keeps the judge's latest word on it."""

from collections import defaultdict
from dataclasses import dataclass, replace
from typing import NamedTuple

from graphtrace.explain.diagnosis import MOST_HOLDERS, Diagnosis
from graphtrace.growth.ignore import Ignore
from graphtrace.growth.judge import judge, raises_alarm
from graphtrace.growth.suspect import Look, Suspect
from graphtrace.heap.holdings import joined
from graphtrace.heap.ledger import Growth, Ledger
from graphtrace.model.evidence import Evidence, Fate, Setting
from graphtrace.model.finding import Explanation, FindingRecord, size_order
from graphtrace.model.paths import Hop, Link, Path
from graphtrace.model.report import ReportRecord
from graphtrace.model.verdict import Reason, Status
from graphtrace.snapshots.schema import SEQUENCE_BITS, Flag

MOST_LEDGERS, MOST_TRACKS = 12, 200
SMALLEST_LISTED = 256 << 10  # of what merely grows
# Once a holder has been emptied, it has to outgrow its size before that by this much to be a leak.
REGROWTH = 8


@dataclass
class Track:
    shapes: list[Path]
    sites: frozenset[int]
    evidence: Evidence
    finding: FindingRecord
    # Made at once, while its capture is at hand. Graphs may turn out to be a leak later.
    explanation: Explanation
    is_explained_as_leak: bool
    clock: int  # when it was last seen
    middle_node: int
    device: str
    cost_per_second: float
    is_local: bool
    is_thread_local: bool
    clock_span: int  # that its items were made over
    emptied_at_cost: int = 0
    is_present: bool = True

    @property
    def status(self) -> Status:
        return self.finding.status

    @property
    def raises_alarm(self) -> bool:
        return raises_alarm(self.evidence)

    @property
    def has_steady_rate(self) -> bool:
        """What is replaced, or was made in one burst, says nothing of when memory will run out."""
        first, now = self.evidence.readings[0], self.evidence.readings[-1]
        was_seen_growing = self.finding.bytes_per_step is not None or first.cost < now.cost
        return was_seen_growing and not self.evidence.has_dropped_items

    def is_same(self, other: "Track") -> bool:
        """By its path, or by the line that made it: memory may pass from one name to another."""
        shares_line = bool(self.sites & other.sites) and self.clock != other.clock
        return shares_line or any(
            mine == theirs or (self.clock != other.clock and _are_nested(mine, theirs))
            for mine in self.shapes
            for theirs in other.shapes
        )

    def revise(self, evidence: Evidence) -> None:
        self.evidence, reason = evidence, judge(evidence)
        told = self.explanation
        if self.is_explained_as_leak and reason.status != Status.LEAK:
            told = replace(told, fix="", fixed_line=None, gradients="")
        self.finding = replace(self.finding, reason_code=reason, _explanation=told)


class History:
    def __init__(self, ignore: Ignore | None = None) -> None:
        self.tracks: list[Track] = []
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
        suspects = [each for each in suspects if each.is_worth_a_look()]
        judged = [Judged(each, *self._evidence(each, now)) for each in suspects]
        fresh = [_track(*each) for each in _one_for_each_cause(judged, now, growth)]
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

    def end(self) -> None:
        """The job has ended with nothing changed since the last capture."""
        for track in self.tracks:
            if track.evidence.fate == Fate.ALIVE:
                track.revise(replace(track.evidence, fate=Fate.LAST_SEEN))

    def heeded(self) -> list[Track]:
        return [each for each in self.tracks if not self._ignore.covers(each.finding.paths)]

    def report(
        self, now: Diagnosis, most_holders: int = MOST_HOLDERS
    ) -> ReportRecord[FindingRecord]:
        return self.with_verdicts(now.report(most_holders))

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
        suspect.middle_node,
        suspect.device,
        suspect.cost_per_second(finding),
        suspect.subject.frame is not None,
        suspect.subject.passes_through(Flag.THREAD_LOCAL),
        clock - (suspect.oldest_clock or 0),
        emptied_at_cost,
    )
    track.revise(evidence)
    return track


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


def _are_nested(*paths: Path) -> bool:
    """One leads into the other's items. A later capture may show which part of them grows."""
    outer, inner = sorted(paths, key=lambda each: len(each.hops))
    is_pile = outer.hops[-1:] == (Hop(Link.ITEM),)
    return is_pile and outer == Path(inner.root, inner.hops[: len(outer.hops)])


def _is_in(track: Track, now: Diagnosis) -> bool:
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
