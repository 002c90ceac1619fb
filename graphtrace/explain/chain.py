"""The hops from a root down to one typical storage, folded so that they fit on a screen."""

import os
from itertools import groupby

import numpy as np

from graphtrace.heap.holdings import Holding
from graphtrace.heap.paths import Paths
from graphtrace.heap.tree import Entry
from graphtrace.model import units
from graphtrace.model.finding import ChainHop
from graphtrace.model.paths import Link
from graphtrace.snapshots.schema import Array, Kind

MOST_HOPS = 24
MOST_NODE_NAMES = 4


def loop_edges(paths: Paths, head: int) -> list[int]:
    """Once around the cycle that `head` stands for."""
    tree = paths.tree
    closing = np.flatnonzero(tree.target[: tree.first_entry] == head)
    for edge in closing[np.argsort(tree.distance[tree.source[closing]])][:16].tolist():
        edges = tree.edges_down_to(edge)
        if tree.target[edges[0]] == head:
            return edges[1:]
    return []


def named_edge(paths: Paths, loop: list[int]) -> int:
    """The edge of a loop that a programmer named."""
    tree = paths.tree
    named = [e for e in loop if tree.link[e] == Link.ATTRIBUTE or paths.is_cell[tree.source[e]]]
    return next((e for e in named if not paths.hop(e).label.startswith("_")), (named or loop)[0])


class Chain:
    def __init__(self, paths: Paths, holding: Holding, end: int, summary: str, steps: int) -> None:
        """`summary` describes the storages like `end`; `steps` is how many the nodes span."""
        self.paths, self.tree, self.heap = paths, paths.tree, paths.heap
        self.edges = self._route(holding, end)
        first, rest = self.edges[0], self.edges[1:]
        is_cycle = self.tree.entry_of(first) in (Entry.STUCK_CYCLE, Entry.GARBAGE)
        self.loop = loop_edges(paths, self.tree.target.item(first)) if is_cycle else []

        self._steps = 0 if is_cycle else steps
        self._hops = [self._root_hop(first)]
        self.change_at = 0
        if self.loop:
            self._walk(self.loop, holding)
            self._hops[-1][1] += ", back at the start"
        self._walk(rest, holding)
        if summary:
            what = self._hops[-1][1].partition(", one of ")[0]
            self._hops[-1][1] = ", ".join(filter(None, [what, summary]))
        if len(self._hops) > MOST_HOPS:
            keep = max(MOST_HOPS // 2, self.change_at + 1)
            skipped = self._hops[keep : -MOST_HOPS // 3]
            if skipped:
                self._hops[keep : keep + len(skipped)] = [["…", units.counted(len(skipped), "hop")]]

    @property
    def hops(self) -> list[ChainHop]:
        return [ChainHop(*hop) for hop in self._hops]

    def _route(self, holding: Holding, end: int) -> list[int]:
        tree = self.tree
        edges = tree.edges_down_to(tree.parent_edge.item(end))
        if not np.isin(edges, holding.edges).any() and holding.subject is not None:
            return tree.edges_down_to(int(holding.edges[0]))
        return edges

    def _root_hop(self, edge: int) -> list[str]:
        vertex, name = self.tree.target.item(edge), str(self.tree.root_of(edge))
        kind, is_root = self.heap.vertices.kind[vertex], self.tree.entry_of(edge) == Entry.ROOT
        if is_root and kind == Kind.NAMESPACE:
            return [f"global in {os.path.basename(self.heap.moment.files.get(name, name))}", ""]
        if is_root and kind == Kind.FRAME:
            return [f"local of {name}", ""]
        return [name, "" if is_root else self._describe(vertex)]

    def _walk(self, edges: list[int], holding: Holding) -> None:
        tree, paths = self.tree, self.paths
        named = set(np.array(edges, int)[np.isin(edges, holding.edges)].tolist())
        if not named and self.loop and edges is self.loop:
            named = {named_edge(paths, self.loop)}
        shown = [
            edge
            for edge in edges
            if edge in named
            or not (paths.is_silent[edge] or tree.link[edge] in (Link.DATA, Link.CLOSURE))
        ]
        for token, grouped in groupby(shown, lambda edge: self._run_key(edge, named)):
            run = list(grouped)
            target = tree.target.item(run[-1])
            if token == "nodes":
                self._add_nodes(run)
            elif run[0] in named and len(holding.edges) > 1 and not self.loop:
                many = f"{self._describe(target)}, one of {len(holding.edges):,}"
                self._add(run[0], str(paths.common_hop(holding.edges)), many)
            else:
                repeats = f" (× {len(run):,})" if len(run) > 1 else ""
                self._add(run[0], f"{paths.hop(run[0])}{repeats}", self._describe(target))
            if run[0] in named and not self.change_at:
                self.change_at = len(self._hops) - 1

    def _run_key(self, edge: int, named: set[int]) -> object:
        link = self.tree.link.item(edge)
        if edge in named:
            return edge
        if link in (Link.GRAD_FN, Link.NEXT):
            return "nodes"
        return (link, self.tree.label.item(edge)) if link == Link.ATTRIBUTE else edge

    def _add(self, edge: int, token: str, what: str) -> None:
        source = self.tree.source.item(edge)
        if self.tree.link[edge] == Link.SAVED:
            token = f"{self.heap.type_of(source)} saved {self.paths.hop(edge).label}"
        elif self.paths.is_cell[source]:
            scope, _, token = self.heap.name_of(source).rpartition(".")
            if self.change_at or self.loop:
                what += f", a variable of {scope}"
            elif self._hops != [[f"local of {scope}", ""]]:
                self._hops = [[f"closure over {scope}", ""]]
        elif len(self._hops) == 1 and self._hops[0][1] == "":
            token = token.removeprefix(".")
        self._hops.append([token, what])

    def _add_nodes(self, run: list[int]) -> None:
        nodes = self.tree.target[run]
        types = nodes[np.append(True, np.diff(self.heap.vertices.type[nodes]) != 0)]
        if len(types) > MOST_NODE_NAMES:
            names = [*map(self.heap.type_of, types[:2]), f"… {len(nodes) - 3:,} more"]
            names.append(self.heap.type_of(types[-1]))
        else:
            names = list(map(self.heap.type_of, types))
        through = ""
        if self._steps > 1 and not self.heap.is_accumulator[nodes[-1]]:
            through, self._steps = f", through {self._steps:,} steps", 0
        token = ".grad_fn" if self.tree.link[run[0]] == Link.GRAD_FN else ".next_functions"
        self._hops.append([token, " → ".join(names) + through])

    def _describe(self, vertex: int) -> str:
        heap = self.heap
        what = heap.type_of(vertex)
        if heap.vertices.kind[vertex] == Kind.TENSOR:
            shape = heap.shape_of(heap.row[vertex])
            return what if shape is None else f"{what} {shape}"
        if bound := heap.vertices.bound[vertex]:
            return f"{what}, at most {bound:,} items"
        return what if self.paths.is_cell[vertex] else f"{what} {heap.name_of(vertex)}".strip()


def steps_spanned(steps: Array) -> int:
    return len(np.unique(steps[steps >= 0]))
