"""Folds the tree by path shape, so that history[0] to history[999] are one pattern, history[*].

Patterns do not depend on addresses or on positions, which is what lets snapshots be compared.
"""

from dataclasses import dataclass, field

import numpy as np

from graphtrace.heap import graph
from graphtrace.heap.paths import Paths
from graphtrace.model.paths import DIGITS, Anchorage, Hop, Link, Path, Root
from graphtrace.snapshots.heap import NODE_WEIGHT
from graphtrace.snapshots.schema import Array, Flag, Kind

MOST_NAMES = 8  # more keys than this are data, not names
DEEPEST = 200
RESTART = Link.ENTRY + 1


@dataclass(eq=False)
class Pattern:
    id: int
    parent: "Pattern | None"
    token: int
    path: Path
    edge: int  # one example
    count: int = 0
    is_module: bool = False
    is_linked: bool = False  # heads a structure of any depth, such as a linked list
    has_own_weight: bool = False
    bytes: int = 0  # all the way down
    nodes: int = 0
    cost: int = 0
    children: list["Pattern"] = field(default_factory=list)

    @property
    def link(self) -> int:
        return self.token >> 32

    @property
    def weight(self) -> int:
        return self.bytes + NODE_WEIGHT * self.nodes

    @property
    def fan_out(self) -> float:
        return self.count / max(1, self.parent.count if self.parent else 1)


class Patterns:
    """`families` also folds numbered attributes, such as cache_1 to cache_99, into cache_*."""

    def __init__(self, paths: Paths, families: bool) -> None:
        self.paths, self.tree, self.heap = paths, paths.tree, paths.heap
        self._stems: list[str] = []
        self._tokens = self._edge_tokens(families)
        self.all = [Pattern(0, None, 0, Path(Root(Anchorage.NAME)), -1, 1)]
        self._by_key: dict[tuple[int, int], Pattern] = {}
        # -1 inside graphs and storages, where no name reaches.
        self.of_vertex = np.full(self.tree.top + 1, -1, np.int32)
        self.of_vertex[self.tree.top] = 0
        self._grow()
        self._weigh()

    def of_edges(self, edges: Array) -> Array:
        """The pattern of each edge out of a vertex that has one."""
        if not len(edges):
            return np.zeros(0, np.int32)
        parents, tokens = self.of_vertex[self.tree.source[edges]], self._tokens[edges]
        # Neighbours mostly agree, and sorting only the heads of runs is much cheaper.
        is_head = np.append(True, (parents[1:] != parents[:-1]) | (tokens[1:] != tokens[:-1]))
        heads = np.flatnonzero(is_head)
        keys = parents[heads].astype(np.int64) << 36 | tokens[heads]
        _, first, index = np.unique(keys, return_index=True, return_inverse=True)
        first = heads[first]
        examples = zip(
            parents[first].tolist(), tokens[first].tolist(), edges[first].tolist(), strict=True
        )
        ids = np.array([self._child(*example).id for example in examples], np.int32)
        return np.asarray(ids[index][np.cumsum(is_head) - 1])

    def _edge_tokens(self, families: bool) -> Array:
        tree = self.tree
        tokens = tree.link.astype(np.int64) << 32 | tree.label
        is_key = tree.link == Link.KEY
        is_data = np.bincount(tree.source[is_key], minlength=tree.top + 1) > MOST_NAMES
        tokens[(tree.link == Link.INDEX) | is_key & is_data[tree.source]] = Link.ITEM << 32
        if families:
            self._fold_families(tokens)
        restarting = np.flatnonzero(self.paths.restarts[tree.target[: tree.first_entry]])
        tokens[restarting] = RESTART << 32 | self.heap.vertices.name[
            tree.target[restarting]
        ].astype(np.int64)
        return np.asarray(tokens)

    def _fold_families(self, tokens: Array) -> None:
        tree = self.tree
        edges = np.flatnonzero(tree.link == Link.ATTRIBUTE)
        stem_of = np.full(len(tree.strings), -1, np.int64)
        stems: dict[str, int] = {}
        for label in np.flatnonzero(np.bincount(tree.label[edges])).tolist():
            if (stem := DIGITS.sub("*", tree.strings[label])) != tree.strings[label]:
                stem_of[label] = stems.setdefault(stem, len(stems))
        self._stems = list(stems)
        edges = edges[stem_of[tree.label[edges]] >= 0]
        numbers = stem_of[tree.label[edges]]
        _, family, sizes = np.unique(numbers << 32 | tree.source[edges], False, True, True)
        large = sizes[family] > MOST_NAMES
        tokens[edges[large]] = Link.ATTRIBUTE << 32 | len(tree.strings) + numbers[large]

    def _child(self, parent_id: int, token: int, edge: int) -> Pattern:
        if known := self._by_key.get((parent_id, token)):
            return known
        parent, link, label = self.all[parent_id], token >> 32, token & 0xFFFFFFFF
        strings = self.tree.strings
        if link == RESTART:
            path = Path(Root(Anchorage.NAME, strings[label]))
        elif link == Link.ENTRY:
            path = Path(self.tree.root_of(edge))
        elif label >= len(strings):
            path = parent.path.then(Hop(Link.ATTRIBUTE, self._stems[label - len(strings)]))
        else:
            path = parent.path.then(self.paths.hop_for(link, label))
        pattern = self._by_key[parent_id, token] = Pattern(len(self.all), parent, token, path, edge)
        pattern.is_module = bool(self.heap.vertices.flags[self.tree.target[edge]] & Flag.MODULE)
        self.all.append(pattern)
        parent.children.append(pattern)
        return pattern

    def _grow(self) -> None:
        tree = self.tree
        frontier = np.array([tree.top])
        for depth in range(DEEPEST + 1):
            edges = tree.out_edges(frontier)
            edges = edges[tree.parent_edge[tree.target[edges]] == edges]
            if not len(edges):
                return
            is_silent = self.paths.is_silent[edges] & ~self.paths.restarts[tree.target[edges]]
            silent, edges = edges[is_silent], edges[~is_silent]
            self.of_vertex[tree.target[silent]] = self.of_vertex[tree.source[silent]]
            ids = self.of_vertex[tree.target[edges]] = self.of_edges(edges)
            counts = np.bincount(ids)
            goes_on = np.zeros(len(counts), bool)
            for at in np.flatnonzero(counts).tolist():
                pattern = self.all[at]
                pattern.count += counts.item(at)
                native = Link.GRAD_FN <= pattern.link <= Link.PART
                goes_on[at] = not native and not _repeats(pattern, depth)
            frontier = tree.target[np.concatenate([silent, edges[goes_on[ids]]])]
            frontier = frontier[self.heap.weight[frontier] == 0]

    def _weigh(self) -> None:
        heap, size = self.heap, len(self.all)
        has_pattern = self.of_vertex >= 0
        nearest = self.of_vertex[graph.nearest_marked(self.tree.parent, has_pattern)][:-1]
        sizes = np.bincount(nearest[heap.buffers.vertex], heap.buffers.size, size).tolist()
        nodes = np.bincount(nearest[heap.nodes.vertex], minlength=size).tolist()
        costs = np.bincount(nearest, heap.cost, size).tolist()
        for pattern in reversed(self.all):
            pattern.cost += int(costs[pattern.id])
            pattern.has_own_weight = bool(sizes[pattern.id] or nodes[pattern.id])
            pattern.bytes += int(sizes[pattern.id])
            pattern.nodes += nodes[pattern.id]
            if pattern.parent:
                pattern.parent.bytes += pattern.bytes
                pattern.parent.nodes += pattern.nodes
                pattern.parent.cost += pattern.cost

    def kind_of(self, pattern: Pattern) -> Kind:
        return Kind(self.heap.vertices.kind[self.tree.target[pattern.edge]])


def _repeats(pattern: Pattern, depth: int) -> bool:
    """Whether the pattern only repeats its ancestors. If so, marks the one where that began."""
    if pattern.is_module and depth < DEEPEST:
        return False
    same, ancestor = [], pattern
    while ancestor.parent:
        if ancestor.token == pattern.token and not ancestor.is_module:
            same.append(ancestor)
        ancestor = ancestor.parent
    if len(same) < (6 if pattern.link == Link.ITEM else 3) and depth < DEEPEST:
        return False
    first = same[-1] if same else pattern
    assert first.parent
    first.is_linked = True
    first.parent.is_linked = True
    return True
