"""Which anchors own each vertex, and how they group into holdings that partition memory."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from graphtrace.heap import freeing, graph
from graphtrace.heap.anchors import Anchors
from graphtrace.heap.ledger import Growth
from graphtrace.heap.patterns import Pattern, Patterns
from graphtrace.model.paths import GRAD, Anchorage, Link
from graphtrace.snapshots.schema import Array

SCALAR_BYTES = 64
Cause = tuple[Pattern, int]  # a variable, and the stack that made the graphs below it


def members(bits: int) -> Iterator[int]:
    while bits:
        lowest = bits & -bits
        yield lowest.bit_length() - 1
        bits ^= lowest


@dataclass
class Share:
    """Anchors that must all go. `own` are those whose vertices it answers for."""

    anchors: list[int]
    own: list[int]
    groups: list[int]  # what is freed


class Ownership:
    """A group is the vertices with one set of owners. Group k < len(anchors) has anchor k alone."""

    def __init__(self, patterns: Patterns, growth: Growth | None) -> None:
        self.patterns, self.growth = patterns, growth
        self.tree, self.heap = tree, heap = patterns.tree, patterns.heap
        self._rules = Anchors(patterns, growth)
        interior = self._rules.interior()

        # Garbage is no owner of what will outlive it.
        is_garbage = graph.padded(tree.is_garbage, False)
        owning = ~interior[tree.target] & (~is_garbage[tree.source] | is_garbage[tree.target])
        owning &= ~tree.is_passing
        self._inner = np.flatnonzero(owning & ~interior[tree.source])
        self._anchor_edges = np.flatnonzero(owning & interior[tree.source])
        ids, self._edge_anchor = np.unique(
            patterns.of_edges(self._anchor_edges), return_inverse=True
        )
        self.anchors: list[Pattern] = [patterns.all[at] for at in ids.tolist()]
        self._edges = graph.Groups(self._edge_anchor, len(ids))

        # The anchor on each vertex's best path; len(anchors) for the interior.
        anchor_of_edge = np.full(len(tree.source), len(ids), np.int32)
        anchor_of_edge[self._anchor_edges] = self._edge_anchor
        head = graph.nearest_marked(tree.parent, interior[tree.parent])[:-1]
        self.anchor_of = anchor_of_edge[tree.parent_edge[head]]

        self.owners: list[int] = []  # of each shared group, as a bit set
        self.group_of = self._group_vertices()
        self._below = graph.Groups(self.anchor_of, len(ids) + 1)
        self._members = graph.Groups(self.group_of, len(ids) + 1 + len(self.owners))
        self._group_weight = np.bincount(
            self.group_of, heap.weight, len(ids) + 1 + len(self.owners)
        )

    def edges_of(self, anchor: int) -> Array:
        return np.asarray(self._anchor_edges[self._edges.of([anchor])])

    def below(self, anchors: list[int]) -> Array:
        return self._below.of(anchors)

    def in_groups(self, groups: list[int]) -> Array:
        return self._members.of(groups)

    def owners_of(self, group: int) -> list[int]:
        shared = group - len(self.anchors) - 1
        return list(members(self.owners[shared])) if shared >= 0 else [group] * (shared < -1)

    def is_native(self, anchor: int) -> bool:
        return self.anchors[anchor].path.root.anchorage == Anchorage.NATIVE_SHARE

    @cached_property
    def stuck_edges(self) -> Array:
        """The edges of cycles that would outlive their anchors."""
        has_edges = np.diff(self.tree.starts) > 0  # most lead to a storage, and so to no cycle
        return freeing.cycles(self.heap, self._inner[has_edges[self.tree.target[self._inner]]])[2]

    def _group_vertices(self) -> Array:
        tree, size = self.tree, len(self.heap)
        source, target = tree.source[self._inner], tree.target[self._inner]
        into = np.concatenate([target, tree.target[self._anchor_edges]])
        owner = np.concatenate([self.anchor_of[source], self._edge_anchor])
        if not len(meetings := into[owner != self.anchor_of[into]]):
            return np.asarray(self.anchor_of)
        shared, group = graph.reachable(size, source, target, meetings), self.anchor_of.copy()

        # Owners can change only where edges join, so work on the stretches between joins.
        from_shared = np.append(shared[source], np.zeros(len(self._anchor_edges), bool))
        is_head = graph.padded(shared & (np.bincount(into, minlength=size) > 1), False)
        region = (np.cumsum(is_head) - 1)[
            graph.nearest_marked(tree.parent, is_head | ~graph.padded(shared, False))
        ]
        count = int(is_head.sum())
        own = [0] * count
        seeds = shared[into] & ~from_shared
        for key in graph.distinct(region[into[seeds]] << 32 | owner[seeds]).tolist():
            own[key >> 32] |= 1 << (key & 0xFFFFFFFF)
        joins = shared[source] & is_head[target]
        sets = graph.union_downstream(count, region[source[joins]], region[target[joins]], own)

        numbers = {bits: at for at, bits in enumerate(dict.fromkeys(sets), len(self.anchors) + 1)}
        self.owners = list(numbers)
        group[shared] = np.array([numbers[bits] for bits in sets])[region[:-1][shared]]
        return np.asarray(group)

    def shares(self) -> list[Share]:
        """Each anchor that holds something, with the co-owners that most of it needs."""
        first_shared = len(self.anchors) + 1
        weights: dict[int, dict[int, float]] = defaultdict(dict)  # by anchor, then by shared group
        shared = np.flatnonzero((self.group_of >= first_shared) & (self.heap.weight > 0))
        keys, index = np.unique(
            self.anchor_of[shared].astype(np.int64) << 32 | self.group_of[shared],
            return_inverse=True,
        )
        for key, weight in zip(
            keys.tolist(), np.bincount(index, self.heap.weight[shared]), strict=True
        ):
            weights[key >> 32][key & 0xFFFFFFFF] = weight

        def priority(anchor: int) -> tuple[bool, int]:
            pattern = self.anchors[anchor]
            return bool(self.growth and self.growth.grows(pattern.path)), pattern.weight

        found, taken = [], set[int]()
        holding = [anchor for anchor, pattern in enumerate(self.anchors) if pattern.weight]
        for anchor in sorted(holding, key=priority, reverse=True):
            if anchor in taken:
                continue
            anchors = self._with_co_owners(anchor, weights[anchor], taken)
            own = [each for each in anchors if self.anchors[each].weight]
            taken.update(own)
            bits = sum(1 << each for each in anchors)
            candidates = {group for each in own for group in weights[each]}
            groups = [g for g in candidates if not self.owners[g - first_shared] & ~bits]
            found.append(Share(anchors, own, own + groups))
        return found

    def _with_co_owners(self, anchor: int, weights: dict[int, float], taken: set[int]) -> list[int]:
        anchors, freed = {anchor: None}, self._group_weight[anchor]
        if cause := self._common_cause(anchor):
            siblings = self._by_cause[cause]
            anchors.update({other: None for other in siblings if other not in taken})
        for group in sorted(weights, key=weights.__getitem__, reverse=True):
            if 2 * freed > self.anchors[anchor].weight:
                break
            others = [other for other in self.owners_of(group) if other not in anchors]
            if all(other not in taken and self._may_join(other, anchor) for other in others):
                anchors.update(dict.fromkeys(others))
                freed += weights[group]
        return list(anchors)

    @cached_property
    def _by_cause(self) -> dict[Cause | None, list[int]]:
        found = defaultdict(list)
        for anchor in range(len(self.anchors)):
            found[self._common_cause(anchor)].append(anchor)
        return found

    def _common_cause(self, anchor: int) -> Cause | None:
        """One statement can give a graph to every weight or .grad of a model: one finding."""
        pattern = self.anchors[anchor]
        if not pattern.nodes:
            return None
        stack = -1 if pattern.path.hops[-1:] == (GRAD,) else self._stack_that_extends(pattern)
        while pattern.parent and pattern.parent.link < Link.ENTRY:
            pattern = pattern.parent
        return None if stack is None else (pattern, stack)

    def _stack_that_extends(self, pattern: Pattern) -> int | None:
        growth, heap = self.growth, self.heap
        if not growth or not growth.grows(pattern.path) or growth.multiplies(pattern.path):
            return None
        for child in pattern.children:
            if child.link == Link.GRAD_FN:
                site = heap.nodes.site[heap.row[self.tree.target[child.edge]]]
                return None if site < 0 else int(heap.site_rows.first_frame[site])
        return None

    def _may_join(self, other: int, anchor: int) -> bool:
        pattern, joining = self.anchors[anchor], self.anchors[other]
        if self.is_native(other) or joining.weight > pattern.weight:
            return False
        # Graphs that pile up are a cause of their own, even where they save another pile's items.
        if joining.nodes and not pattern.nodes and self.growth and joining.count > 1:
            return False
        if not joining.nodes or not self._rules.is_parameters(pattern):
            return True
        # Every graph leads to the parameters. Only the spent graph of one pass is no story itself.
        if joining.bytes > SCALAR_BYTES or joining.count > 1:
            return False
        edges = self.tree.out_edges(self.below([other]))
        targets = self.tree.target[edges[self.tree.link[edges] == Link.NEXT]]
        return bool(np.bincount(targets[self.heap.is_accumulator[targets]]).max(initial=0) <= 2)
