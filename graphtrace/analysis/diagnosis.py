"""Runs the analysis on one heap: its holders, and given earlier ledgers, its leaks."""

import hashlib
from functools import cached_property

import numpy as np

from graphtrace.analysis.explain import Evidence, Explainer, bound_of
from graphtrace.analysis.finding import Finding
from graphtrace.analysis.holdings import Holding, Holdings, holding_of
from graphtrace.analysis.ledger import SMALLEST_LEAK, Growth, Ledger
from graphtrace.analysis.ownership import Ownership
from graphtrace.analysis.paths import Paths
from graphtrace.analysis.patterns import Patterns
from graphtrace.analysis.tree import Entry, Tree
from graphtrace.snapshots.heap import NODE_WEIGHT, Heap


def largest_first(findings: list[Finding]) -> list[Finding]:
    return sorted(findings, key=lambda f: (-f.bytes, -f.shared_bytes, -f.nodes, f.paths))


class Diagnosis:
    def __init__(self, heap: Heap) -> None:
        self.heap = heap

    @cached_property
    def paths(self) -> Paths:
        return Paths(Tree(self.heap))

    @cached_property
    def evidence(self) -> Evidence:
        return Evidence(self.paths)

    @cached_property
    def holdings(self) -> Holdings:
        return Holdings(Ownership(Patterns(self.paths, families=False), None))

    @cached_property
    def holders(self) -> list[Finding]:
        return largest_first([_finding(self.evidence, holding) for holding in self.holdings.all])

    @cached_property
    def _families(self) -> Patterns:
        return Patterns(self.paths, families=True)

    @cached_property
    def ledger(self) -> Ledger:
        return Ledger(self._families)

    def why(self, vertex: int) -> Finding:
        return _finding(self.evidence, holding_of(self.holdings.ownership.patterns, vertex))

    def grown(self, earlier: list[Ledger], by_step: bool = True) -> list[tuple[Finding, Holding, bool]]:
        """Each holder that grew through every interval, and whether that makes it a leak."""
        growth = Growth([*earlier, self.ledger], by_step)
        # All that is under one root may grow by less than the smallest leak; then skip the work.
        if not any(growth.grows(text) for text in self.ledger.amounts):
            return []
        found = []
        for holding in Holdings(Ownership(self._families, growth)).all:
            texts = [pattern.text for pattern in holding.patterns]
            if not growth.grows(*texts):
                continue
            first, *_, last = growth.series(texts)
            size, nodes = last.bytes - first.bytes, last.nodes - first.nodes
            only_nodes = size < SMALLEST_LEAK * (growth.steps or 1) and size < NODE_WEIGHT * nodes
            finding = _finding(self.evidence, holding, only_nodes)
            finding.bytes_per_second = size / growth.seconds
            if growth.steps:
                finding.bytes_per_step, finding.nodes_per_step = size / growth.steps, nodes / growth.steps
            found.append((finding, holding, self._is_leak(holding, growth, nodes > 0)))
        return found

    def _is_leak(self, holding: Holding, growth: Growth, nodes_grow: bool) -> bool:
        heap = self.heap
        if self.paths.tree.entry_of(int(holding.edges[0])) == Entry.GARBAGE and heap.moment.gc_enabled:
            return False
        if bound_of(self.paths, holding) and not nodes_grow:
            return False
        if len(growth.ledgers) < 3:
            return True
        # What is replaced each step can be larger three times running by chance. A leak either
        # keeps old things, or rebuilds them (by torch.cat, say) and never once shrinks.
        buffers, nodes = heap.buffer_rows(holding.vertices), heap.node_rows(holding.vertices)
        previous = growth.ledgers[-2]
        if (heap.buffers.clock[buffers] <= previous.clock).sum() > (len(buffers) > 8):
            return True
        if len(nodes) and growth.steps:
            return bool((heap.nodes.step[nodes[~heap.is_accumulator[heap.nodes.vertex[nodes]]]] < previous.step).any())
        sites = heap.buffers.site[buffers]
        return not (heap.site_rows.shrank[sites[sites >= 0]] > growth.ledgers[0].clock).any()


def _finding(evidence: Evidence, holding: Holding, only_nodes_grow: bool | None = None) -> Finding:
    heap = evidence.heap
    by_device = heap.bytes_by_device(heap.buffer_rows(holding.freed))
    freed = sum(by_device.values())
    return Finding(
        holding.paths,
        freed,
        by_device,
        int(np.count_nonzero(heap.is_node[holding.freed])),
        bool(holding.exact),
        max(0, int(heap.size[holding.vertices].sum()) - freed),
        holding.shared_with,
        hashlib.sha256(ascii(holding.identity).encode()).hexdigest()[:16],
        lambda: Explainer(evidence, holding, only_nodes_grow).explain(),
        bound_of(evidence.paths, holding),
    )
