"""A snapshot's graphs, saved activations and allocations, as tables."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from graphtrace.explain.diagnosis import Diagnosis
from graphtrace.heap import graph
from graphtrace.model.paths import Link
from graphtrace.model.records import Record
from graphtrace.snapshots.schema import Array, Flag, Kind
from graphtrace.snapshots.sites import Tag


@dataclass
class Graph(Record):
    id: int
    nodes: int
    saved_bytes: int
    steps: int  # how many its nodes were made in; 0 if not traced
    holders: list[str]


@dataclass
class Saved(Record):
    node: str
    field: str
    shape: tuple[int, ...] | None
    dtype: str
    bytes: int  # of the whole buffer
    tag: Tag | None
    graph: int | None
    paths: list[str]


@dataclass
class Allocation(Record):
    address: int
    bytes: int
    device: str
    tag: Tag | None
    graph: int | None
    paths: list[str]


class Tables:
    def __init__(self, diagnosis: Diagnosis) -> None:
        self.diagnosis, self.heap = diagnosis, diagnosis.heap
        self._pinning: dict[int, list[str]] = {}

    @cached_property
    def graph_of(self) -> Array:
        """By vertex, or -1. AccumulateGrad is in none, since every forward pass shares it."""
        heap = self.heap
        counts = heap.is_node & ~heap.is_accumulator
        joins = counts[heap.edges.source] & counts[heap.edges.target]
        component = graph.components(
            len(heap), heap.edges.source[joins], heap.edges.target[joins], "weak"
        )
        found = np.full(len(heap) + 1, -1)
        found[:-1][counts] = np.unique(component[counts], return_inverse=True)[1]
        return found

    @cached_property
    def saves(self) -> tuple[Array, Array, Array]:
        """The edge, node and tensor row of each saved tensor that is not a parameter."""
        heap, tree = self.heap, self.diagnosis.paths.tree
        edges = np.flatnonzero(heap.edges.link == Link.SAVED)
        is_tensor = heap.vertices.kind == Kind.TENSOR
        direct, packed = edges[is_tensor[tree.target[edges]]], edges[~is_tensor[tree.target[edges]]]
        edges, tensors = direct, tree.target[direct]
        if len(packed):  # by a saved-tensor hook, into some object
            packing = np.full(len(heap) + 1, -1)
            packing[tree.target[packed]] = packed
            stops = graph.padded(heap.is_node | is_tensor, False) | (packing >= 0)
            above = packing[
                graph.nearest_marked(tree.parent, stops)[tree.parent[heap.tensors.vertex]]
            ]
            edges = np.concatenate([edges, above[above >= 0]])
            tensors = np.concatenate([tensors, heap.tensors.vertex[above >= 0]])
        rows = heap.row[tensors]
        weights = heap.tensors.buffer[heap.has(Flag.PARAMETER)[heap.tensors.vertex]]
        kept = ~np.isin(heap.tensors.buffer[rows], graph.padded(weights, -1))
        return (
            edges[kept],
            tree.source[edges[kept]],
            rows[kept],
        )

    def graphs(self) -> list[Graph]:
        heap, ownership = self.heap, self.diagnosis.holdings.ownership
        members = np.flatnonzero(self.graph_of >= 0)
        ids = self.graph_of[members]
        nodes = np.bincount(ids)

        def pairs(graphs: Array, values: Array) -> tuple[Array, Array]:
            known = (graphs >= 0) & (values >= 0)
            keys = graph.distinct(graphs[known] << 32 | values[known])
            return keys >> 32, keys & 0xFFFFFFFF

        _, savers, rows = self.saves
        of_buffer, buffers = pairs(self.graph_of[savers], heap.tensors.buffer[rows])
        sizes = np.bincount(of_buffer, heap.size[buffers], len(nodes))
        steps = np.bincount(pairs(ids, heap.nodes.step[heap.row[members]])[0], minlength=len(nodes))
        found = [
            Graph(at, int(nodes[at]), int(sizes[at]), int(steps[at]), [])
            for at in range(len(nodes))
        ]
        for at, group in np.transpose(pairs(ids, ownership.group_of[members])).tolist():
            found[at].holders = list(dict.fromkeys(found[at].holders + self._paths(group)))
        return sorted(found, key=lambda each: (-each.saved_bytes, -each.nodes))

    def saved(self) -> list[Saved]:
        heap = self.heap
        found = [
            Saved(
                heap.type_of(heap.edges.source[edge]),
                heap.strings[heap.edges.label[edge]],
                heap.shape_of(row),
                heap.strings[heap.tensors.dtype[row]],
                heap.size.item(buffer),
                self._tag(heap.row.item(buffer)),
                self._graph(self.graph_of.item(node)),
                self.paths_to(buffer),
            )
            for edge, node, row in zip(*(column.tolist() for column in self.saves), strict=True)
            for buffer in [heap.tensors.buffer.item(row)]
        ]
        return sorted(found, key=lambda each: -each.bytes)

    def allocations(self) -> list[Allocation]:
        heap, buffers = self.heap, self.heap.buffers
        # The graph of the node that made it, or else of one that saved it.
        graphs = np.full(len(heap), -1)
        _, savers, rows = self.saves
        graphs[heap.tensors.buffer[rows]] = self.graph_of[savers]
        by_key = dict(
            zip(heap.nodes.key.tolist(), self.graph_of[heap.nodes.vertex].tolist(), strict=True)
        )
        by_key.pop(0, None)
        return [
            Allocation(
                buffers.address.item(row),
                buffers.size.item(row),
                heap.strings[buffers.device.item(row)],
                self._tag(row),
                self._graph(by_key.get(buffers.node.item(row), graphs.item(vertex))),
                self.paths_to(vertex),
            )
            for row in np.argsort(-buffers.size, kind="stable").tolist()
            for vertex in [buffers.vertex.item(row)]
        ]

    def paths_to(self, vertex: int) -> list[str]:
        return self._paths(self.diagnosis.holdings.ownership.group_of.item(vertex))

    def _paths(self, group: int) -> list[str]:
        if group not in self._pinning:
            self._pinning[group] = self.diagnosis.holdings.pinning(group)
        return self._pinning[group]

    def _tag(self, row: int) -> Tag | None:
        buffers = self.heap.buffers
        return self.heap.sites.tag(
            buffers.site.item(row), buffers.step.item(row), buffers.node.item(row)
        )

    @staticmethod
    def _graph(number: int) -> int | None:
        return None if number < 0 else number
