"""Runs the analysis on one heap, as far as it is asked to."""

import hashlib
from collections.abc import Iterable
from functools import cached_property

import numpy as np

from graphtrace.explain import breakdown
from graphtrace.explain.explainer import Explainer
from graphtrace.explain.subject import HeapFacts, Subject
from graphtrace.heap.holdings import Holding, Holdings
from graphtrace.heap.host import HostHolders
from graphtrace.heap.ledger import Growth, Ledger
from graphtrace.heap.ownership import Ownership
from graphtrace.heap.paths import Paths
from graphtrace.heap.patterns import Patterns
from graphtrace.heap.tree import Tree
from graphtrace.heap.why import holding_of, with_parts
from graphtrace.host.causes import of_one_process
from graphtrace.model.finding import FindingRecord, size_order
from graphtrace.model.host import Figures, Host
from graphtrace.model.paths import Path
from graphtrace.model.report import ReportRecord
from graphtrace.model.verdict import Reason
from graphtrace.snapshots.heap import Heap
from graphtrace.snapshots.schema import Array

MOST_HOLDERS = 200
# A report leaves out a holder that is under both of these: bytes, and a share of the largest.
FEW_BYTES, SMALL_SHARE = 4096, 0.01


class Diagnosis:
    def __init__(self, heap: Heap) -> None:
        self.heap = heap

    @cached_property
    def paths(self) -> Paths:
        return Paths(Tree(self.heap))

    @cached_property
    def facts(self) -> HeapFacts:
        return HeapFacts(self.paths)

    @cached_property
    def holdings(self) -> Holdings:
        return Holdings(Ownership(Patterns(self.paths, families=False), None))

    @cached_property
    def holders(self) -> list[FindingRecord]:
        return sorted(map(self._holder, self.holdings.all), key=size_order)

    @cached_property
    def _families(self) -> Patterns:
        return Patterns(self.paths, families=True)

    @cached_property
    def ledger(self) -> Ledger:
        return Ledger(self._families, self.host.ledger if self.host else None)

    @cached_property
    def host(self) -> HostHolders | None:
        return HostHolders(self.heap) if self.heap.host else None

    def host_section(self, earlier: Iterable[Figures] = ()) -> Host | None:
        if not (host := self.host):
            return None
        return of_one_process(self.heap.moment.time, [*earlier, host.figures], host.paths_by_cause)

    def holdings_under(self, growth: Growth) -> list[Holding]:
        """Anchored where they multiply."""
        return Holdings(Ownership(self._families, growth)).all

    def why(self, vertex: int) -> FindingRecord:
        return self.why_all(with_parts(self.paths, vertex))

    def why_all(self, vertices: Array) -> FindingRecord:
        return self._holder(holding_of(self.holdings.ownership.patterns, vertices))

    def report(self, most_holders: int = MOST_HOLDERS) -> ReportRecord[FindingRecord]:
        """Of what is live, with no word on growth."""
        heap, sizes = self.heap, breakdown.site_sizes(self.heap)
        ranked = sorted(self.holders, key=lambda each: -each.held_bytes)
        least = min(FEW_BYTES, SMALL_SHARE * ranked[0].held_bytes) if ranked else 0
        shown = [each for each in ranked if each.held_bytes >= least or each.nodes > 64]
        shown = sorted(shown[:most_holders], key=size_order)
        return ReportRecord(
            holders=shown,
            more_holders=len(ranked) - len(shown),
            live_bytes=heap.bytes_by_device(heap.row[heap.buffers.vertex]),
            by_line=breakdown.by_line(heap.sites, sizes, heap.sources),
            by_module=breakdown.by_module(heap.sites, sizes),
            timeline=heap.moment.timeline,
            peak=heap.moment.peak,
            host=self.host_section(),
            notes=list(heap.moment.notes),
        )

    def gather_sources(self, most_holders: int = MOST_HOLDERS) -> None:
        """Reads the source that a report on this heap quotes, so that its file can carry it."""
        for holder in self.report(most_holders).holders:
            _ = holder.explanation

    def _holder(self, holding: Holding) -> FindingRecord:
        return finding_of(Subject(self.facts, holding), Reason.NO_GROWTH)


def fingerprint(path: Path) -> str:
    root, hops = path
    structure = [int(root.anchorage), *root[1:], *((int(hop.link), hop.label) for hop in hops)]
    return hashlib.sha256(ascii(structure).encode()).hexdigest()[:16]


def finding_of(subject: Subject, reason: Reason) -> FindingRecord:
    heap, holding = subject.heap, subject.holding
    by_device = heap.bytes_by_device(heap.buffer_rows(holding.freed))
    freed = sum(by_device.values())
    return FindingRecord(
        holding.paths,
        freed,
        by_device,
        int(np.count_nonzero(heap.is_node[holding.freed])),
        bool(holding.exact),
        max(0, int(heap.size[holding.vertices].sum()) - freed),
        holding.shared_with,
        fingerprint(holding.identity),
        subject.bound,
        reason,
        _explanation=lambda: Explainer(subject, reason).explain(),
    )
