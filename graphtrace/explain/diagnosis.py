"""Runs the analysis on one heap: its holders, and given earlier ledgers, its leaks."""

import hashlib
from functools import cached_property

import numpy as np

from graphtrace.explain.explainer import Evidence, Explainer, bound_of
from graphtrace.heap.holdings import Holding, Holdings, holding_of
from graphtrace.heap.ledger import SMALLEST_LEAK, Growth, Ledger
from graphtrace.heap.ownership import Ownership
from graphtrace.heap.paths import Paths
from graphtrace.heap.patterns import Patterns
from graphtrace.heap.tree import Entry, Tree
from graphtrace.model.finding import Finding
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
        return largest_first([finding_of(self.evidence, holding) for holding in self.holdings.all])

    @cached_property
    def _families(self) -> Patterns:
        return Patterns(self.paths, families=True)

    @cached_property
    def ledger(self) -> Ledger:
        return Ledger(self._families)

    def why(self, vertex: int) -> Finding:
        return finding_of(self.evidence, holding_of(self.holdings.ownership.patterns, vertex))

    def grown(self, earlier: list[Ledger]) -> list["Grown"]:
        """Each holder that has grown through every interval since the first of these ledgers."""
        growth = Growth([*earlier, self.ledger])
        if not any(growth.grows(text) for text in self.ledger.amounts):
            return []
        holdings = Holdings(Ownership(self._families, growth)).all
        return [
            Grown(self.evidence, each, growth) for each in holdings if growth.grows(*each.texts)
        ]


class Grown:
    """A holder that grew, which is not yet to say that it leaks."""

    def __init__(self, evidence: Evidence, holding: Holding, growth: Growth) -> None:
        self.evidence, self.holding, self.growth = evidence, holding, growth
        self.heap = heap = evidence.heap
        self.series = growth.series(holding.texts)
        self.buffers = heap.buffer_rows(holding.vertices)
        self.nodes = heap.node_rows(holding.vertices[~heap.is_accumulator[holding.vertices]])
        self.nodes_grow = self.series[-1].nodes > self.series[0].nodes

    def finding(self, since: int = 0) -> Finding:
        """With its rates from the ledger at position `since` to the last."""
        first, last = self.growth.ledgers[since], self.growth.ledgers[-1]
        size = self.series[-1].bytes - self.series[since].bytes
        nodes = self.series[-1].nodes - self.series[since].nodes
        steps = (last.step or 0) - (first.step or 0) if self.growth.has_steps else 0
        only_nodes = size < SMALLEST_LEAK * max(steps, 1) and size < NODE_WEIGHT * nodes
        found = finding_of(self.evidence, self.holding, only_nodes)
        found.bytes_per_second = size / max(last.time - first.time, 1e-9)
        if steps:
            found.bytes_per_step, found.nodes_per_step = size / steps, nodes / steps
        return found

    def is_leak(self) -> bool:
        paths, edge = self.evidence.paths, int(self.holding.edges[0])
        if paths.tree.entry_of(edge) == Entry.GARBAGE and self.heap.moment.gc_enabled:
            return False
        if bound_of(paths, self.holding) and not self.nodes_grow:
            return False
        return len(self.series) < 3 or self._keeps_old_things() or self._never_shrank()

    # What is replaced each step can be larger three times running by chance. A leak either keeps
    # old things, or rebuilds them (by torch.cat, say) and never once shrinks.

    def _keeps_old_things(self) -> bool:
        heap, (*_, before, previous, _) = self.heap, self.growth.ledgers
        if self.nodes_grow and len(self.nodes):
            return not self.growth.has_steps or bool(
                (heap.nodes.step[self.nodes] < previous.step).any()
            )
        clock = heap.buffers.clock[self.buffers]
        is_old = (clock == 0) | (clock > before.clock) & (clock <= previous.clock)
        return bool(
            4 * heap.buffers.size[self.buffers[is_old]].sum()
            > self.series[-2].bytes - self.series[-3].bytes
        )

    def _never_shrank(self) -> bool:
        sites = self.heap.buffers.site[self.buffers]
        shrank = self.heap.site_rows.shrank[sites[sites >= 0]]
        return not self.nodes_grow and not (shrank > self.growth.ledgers[0].clock).any()


def finding_of(
    evidence: Evidence, holding: Holding, only_nodes_grow: bool | None = None
) -> Finding:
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
