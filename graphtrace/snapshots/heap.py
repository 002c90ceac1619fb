"""One capture: the ownership graph, its tags, and the circumstances."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from graphtrace.model.host import Figures
from graphtrace.model.peak import Peak
from graphtrace.model.report import Sample
from graphtrace.snapshots.schema import (
    Array,
    Buffers,
    Edges,
    Frames,
    HostSizes,
    HostTables,
    Kind,
    Nodes,
    SiteRows,
    Tensors,
    Vertices,
)
from graphtrace.snapshots.sites import Sites
from graphtrace.source.sources import Sources

TABLES = {
    "vertices": Vertices,
    "edges": Edges,
    "tensors": Tensors,
    "nodes": Nodes,
    "buffers": Buffers,
    "frames": Frames,
    "site_rows": SiteRows,
}
HOST_TABLES = {"vertices": Vertices, "edges": Edges, "sizes": HostSizes}

# What a node costs in host memory, roughly. It lets graphs of nodes alone be ranked beside bytes.
NODE_WEIGHT = 512
# Likewise a tensor's own objects. Its bytes are rounded up to a block of its allocator.
TENSOR_OBJECTS, CPU_BLOCK, CUDA_BLOCK = 400, 64, 512


@dataclass
class Moment:
    time: float = 0.0
    step: int | None = None  # None where no step has been seen
    clock: int = 0
    gc_enabled: bool = True
    settled: bool = True  # other threads had come to rest
    profiler_records_shapes: bool = False
    in_ipython: bool = False
    notes: list[str] = field(default_factory=list)
    files: dict[str, str] = field(default_factory=dict)  # the user's modules, by name
    timeline: list[Sample] = field(default_factory=list)
    peak: Peak | None = None
    host: Figures | None = None


@dataclass
class Heap:
    strings: list[str]
    vertices: Vertices
    edges: Edges
    tensors: Tensors
    nodes: Nodes
    buffers: Buffers
    frames: Frames
    site_rows: SiteRows
    moment: Moment
    sources: Sources
    host: HostTables | None = None
    # By a module's address and its type's. A file has none.
    module_paths: Mapping[tuple[int, int], str] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.vertices.kind)

    @cached_property
    def sites(self) -> Sites:
        return Sites(self.strings, self.frames, self.site_rows)

    @cached_property
    def size(self) -> Array:
        """Bytes, by vertex."""
        size = np.zeros(len(self), np.int64)
        size[self.buffers.vertex] = self.buffers.size
        return size

    @cached_property
    def is_node(self) -> Array:
        return np.asarray(self.vertices.kind == Kind.NODE)

    @cached_property
    def weight(self) -> Array:
        return np.asarray(self.size + NODE_WEIGHT * self.is_node)

    @cached_property
    def cost(self) -> Array:
        """By vertex: the memory that it takes, which for a scalar is far more than its bytes."""
        buffers, cost = self.buffers, NODE_WEIGHT * self.is_node.astype(np.int64)
        block = np.where(buffers.device == self.string_id("cpu"), CPU_BLOCK, CUDA_BLOCK)
        cost[buffers.vertex] = -(-buffers.size // block) * block + TENSOR_OBJECTS
        return cost

    @cached_property
    def row(self) -> Array:
        """A vertex's row in `tensors`, `nodes` or `buffers`. It is in one of them at most."""
        row = np.full(len(self), -1, np.int32)
        for table in (self.tensors, self.nodes, self.buffers):
            row[table.vertex] = np.arange(len(table.vertex))
        return row

    @cached_property
    def is_accumulator(self) -> Array:
        return np.asarray(self.is_node & (self.vertices.type == self.string_id("AccumulateGrad")))

    def has(self, flag: int) -> Array:
        return np.asarray(self.vertices.flags & int(flag) != 0)

    def string_id(self, text: str) -> int:
        return self.strings.index(text) if text in self.strings else -1

    def type_of(self, vertex: int) -> str:
        return self.strings[int(self.vertices.type[vertex])]

    def name_of(self, vertex: int) -> str:
        return self.strings[int(self.vertices.name[vertex])]

    def shape_of(self, tensor_row: int) -> tuple[int, ...] | None:
        text = self.strings[self.tensors.shape[tensor_row]]
        return None if text == "?" else tuple(int(size) for size in text.split(",") if size)

    @cached_property
    def tensor_of(self) -> Array:
        """By buffer row: the row of the view that uses most of it, or -1.

        Of equal views it is the one with the most dimensions.
        """
        tensors, found = self.tensors, np.full(len(self.buffers.size), -1)
        shapes, index = np.unique(tensors.shape, return_inverse=True)
        ranks = np.array([self.strings[each].count(",") for each in shapes.tolist()], int)[index]
        order = np.lexsort((ranks, tensors.used))
        order = order[tensors.buffer[order] >= 0]
        found[self.row[tensors.buffer[order]]] = order
        return found

    def shape_in(self, buffer_row: int) -> tuple[int, ...] | None:
        tensor = self.tensor_of.item(buffer_row)
        return self.shape_of(tensor) if tensor >= 0 else None

    def buffer_rows(self, vertices: Array) -> Array:
        return np.asarray(self.row[vertices[self.size[vertices] > 0]])

    def node_rows(self, vertices: Array) -> Array:
        return np.asarray(self.row[vertices[self.is_node[vertices]]])

    def bytes_by_device(self, buffer_rows: Array) -> dict[str, int]:
        devices, sizes = self.buffers.device[buffer_rows], self.buffers.size[buffer_rows]
        return {self.strings[d]: int(sizes[devices == d].sum()) for d in np.unique(devices)}
