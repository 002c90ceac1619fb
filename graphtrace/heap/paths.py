"""Paths as a programmer writes them: from edges to text, and back."""

import re
from functools import cached_property

import numpy as np

from graphtrace.errors import UnknownPathError
from graphtrace.heap import graph
from graphtrace.heap.tree import Entry, Tree
from graphtrace.model.paths import ANY_ITEM, DIGITS, SUBSCRIPTS, Anchorage, Hop, Link, Path, Root
from graphtrace.snapshots.schema import Array, Kind

LONGEST_PATH = 40  # edges; a longer path starts from a numbered vertex, as in AddBackward0#812
NUMBERED = re.compile(r"\w+#(\d+)")
INDEX = re.compile(r"\[(\d{1,9})\]")


class Paths:
    def __init__(self, tree: Tree) -> None:
        self.tree, self.heap = tree, tree.heap
        kind = tree.heap.vertices.kind
        # A path starts anew at a module's globals and at a closure's cell.
        restarts = ((kind == Kind.CELL) | (kind == Kind.NAMESPACE)) & (self.heap.vertices.name > 0)
        self.restarts = graph.padded(restarts, False)
        self.is_cell = graph.padded(kind == Kind.CELL, False)
        # A cell's value is a variable; other content is just a part of its owner.
        self.is_silent = (tree.link == Link.CONTENT) & ~self.is_cell[tree.source]

    def hop_for(self, link: int, label: int) -> Hop:
        if link == Link.ENTRY:
            return Hop(Link.ENTRY)
        numeric = link in (Link.INDEX, Link.NEXT)
        return Hop(Link(link), str(label) if numeric else self.tree.strings[label])

    def hop(self, edge: int) -> Hop:
        return self.hop_for(self.tree.link.item(edge), self.tree.label.item(edge))

    def common_hop(self, edges: Array) -> Hop:
        link, label = self.tree.link[edges], self.tree.label[edges]
        is_alike = len(edges) == 1 or ((link == link[0]).all() and (label == label[0]).all())
        return self.hop(edges[0]) if is_alike else self.hop(edges[0]).general

    def path(self, edges: Array) -> Path:
        """The path of edges that share a pattern, with [*] wherever they differ."""
        tree, hops = self.tree, list[Hop]()
        while len(hops) < LONGEST_PATH:
            if edges[0] >= tree.first_entry:
                return Path(tree.root_of(edges[0]), tuple(hops[::-1]))
            hops.append(self.common_hop(edges))
            sources = tree.source[edges]
            while True:
                if self.restarts[sources[0]]:
                    root = Root(Anchorage.NAME, self.heap.name_of(sources[0]))
                    return Path(root, tuple(hops[::-1]))
                edges = tree.parent_edge[sources]
                silent = self.is_silent[edges]
                if not silent.any():
                    break
                sources = np.where(silent, tree.source[edges], sources)
            edges = graph.distinct(edges) if len(edges) > 1 else edges
        return Path(self._numbered_root(tree.target[edges[0]]), tuple(hops[::-1]))

    def numbered(self, edge: int) -> Path:
        """A path that names this edge alone."""
        return Path(self._numbered_root(self.tree.source.item(edge)), (self.hop(edge),))

    def _numbered_root(self, vertex: int) -> Root:
        return Root(Anchorage.NAME, f"{self.heap.type_of(vertex)}#{vertex}")

    def resolve(self, path: str) -> Array:
        """The edges that a path names: its last reference, under each match of its wildcards."""
        if not isinstance(path, str):
            raise TypeError(
                f"a path is a string such as 'train.history', not {type(path).__name__}"
            )
        found = [self._whole_paths.get(path, np.zeros(0, np.int64))]
        furthest = [""]
        starts = [
            (self._starts[path[:end]], end)
            for end in range(1, len(path))
            if path[end] in ".[" and path[:end] in self._starts
        ]
        if (numbered := NUMBERED.match(path)) and int(numbered[1]) < len(self.heap):
            starts.append((np.array([int(numbered[1])]), numbered.end()))
            if numbered.end() == len(path):  # a cell
                found.append(self.tree.out_edges(starts[-1][0]))
        while starts:
            vertices, at = starts.pop()
            furthest.append(path[:at])
            for edges, length in self._matches(self._own_edges(vertices), path[at:]):
                if at + length == len(path):
                    found.append(self._through_cells(edges))
                elif path[at + length] in ".[":
                    starts.append((graph.distinct(self.tree.target[edges]), at + length))
        edges = graph.distinct(np.concatenate(found))
        if not len(edges):
            known = max(furthest, key=len)
            raise UnknownPathError(
                f"{path!r} is not a reference that leads to a tensor in this snapshot"
                + (f"; it is known as far as {known!r}" if known else "")
            )
        return edges

    def _through_cells(self, edges: Array) -> Array:
        to_cell = self.is_cell[self.tree.target[edges]]
        return np.concatenate(
            [edges[~to_cell], self.tree.out_edges(self.tree.target[edges[to_cell]])]
        )

    def _own_edges(self, vertices: Array) -> Array:
        found = []
        for _ in range(LONGEST_PATH):
            edges = self.tree.out_edges(vertices)
            is_content = self.tree.link[edges] == Link.CONTENT
            found.append(edges[~is_content])
            vertices = self.tree.target[edges[is_content]]
            if not len(vertices):
                break
        return np.concatenate(found)

    def _matches(self, edges: Array, rest: str) -> list[tuple[Array, int]]:
        link, label = self.tree.link[edges], self.tree.label[edges]
        if rest.startswith(ANY_ITEM):
            return [(edges[np.isin(link, SUBSCRIPTS)], len(ANY_ITEM))]
        if index := INDEX.match(rest):
            return [(edges[(link == Link.INDEX) & (label == int(index[1]))], index.end())]
        keys = link.astype(np.int64) << 32 | label
        keys_by_length: dict[int, list[int]] = {}
        for key in graph.distinct(keys[link != Link.INDEX]).tolist():
            token = str(self.hop_for(key >> 32, key & 0xFFFFFFFF))
            for form in {token, token.replace("'", '"'), DIGITS.sub("*", token)}:
                if rest.startswith(form):
                    keys_by_length.setdefault(len(form), []).append(key)
        return [(edges[np.isin(keys, each)], length) for length, each in keys_by_length.items()]

    @cached_property
    def _starts(self) -> dict[str, Array]:
        tree = self.tree
        restarting = np.flatnonzero(self.restarts)
        return self._by_text(
            np.concatenate([tree.label[tree.first_entry :], self.heap.vertices.name[restarting]]),
            np.concatenate([tree.entered, restarting]),
        )

    @cached_property
    def _whole_paths(self) -> dict[str, Array]:
        """Closure variables, and the words for native holders and cycles."""
        tree = self.tree
        values = tree.out_edges(np.flatnonzero(self.is_cell))
        entries = tree.first_entry + np.flatnonzero(
            (tree.entry != Entry.ROOT)
            | (self.heap.vertices.kind[tree.entered] == Kind.BACKWARD_QUEUE)
        )
        names = np.concatenate([self.heap.vertices.name[tree.source[values]], tree.label[entries]])
        return self._by_text(names, np.concatenate([values, entries]))

    def _by_text(self, labels: Array, values: Array) -> dict[str, Array]:
        ids, index = np.unique(labels, return_inverse=True)
        groups = graph.Groups(index, len(ids))
        found: dict[str, Array] = {}
        for at, label in enumerate(ids.tolist()):
            text, mine = self.tree.strings[label], values[groups.of([at])]
            found[text] = graph.distinct(np.concatenate([found.get(text, mine[:0]), mine]))
        return found
