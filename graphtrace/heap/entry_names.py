"""Words for the vertices that no edge explains. A torch mechanism is named only on evidence."""

import os

import numpy as np

from graphtrace.heap import graph
from graphtrace.snapshots.heap import Heap
from graphtrace.snapshots.schema import Array, Kind

NATIVE = "native code"
CYCLE = "reference cycle"
AUTOCAST = "the autocast weight cache"
CUBLAS = "cuBLAS workspaces"
FAILED_BACKWARD = "the autograd engine's queue, after a failed backward"
PROFILER = "the profiler, which is recording shapes"
STREAM = "freed blocks that a CUDA stream may still use"
LANDMARKS = {"autocast": AUTOCAST, "cublas": CUBLAS}
ROOT_ENTRY, NATIVE_ENTRY = 0, 1


def name_entries(
    heap: Heap, entered: Array, entry: Array, parent: Array
) -> tuple[list[str], Array]:
    """The names, and each entry's index among them. Entries of one shape and origin share one."""
    vertices, buffers = heap.vertices, heap.buffers
    on_top = (parent[entered] == len(heap)) & (entry != ROOT_ENTRY)
    largest = _largest_buffers(heap, parent)[entered] if on_top.any() else np.full(len(entry), -1)

    def of_largest(column: Array, default: int) -> Array:
        return np.where(on_top, graph.padded(column, default)[largest], default)

    site, size = of_largest(buffers.site, -1), of_largest(buffers.size, 0)
    cached_casts = _is_cached_by_autocast(heap, entered, site, size)
    facts = np.stack(
        [
            *(
                entry,
                on_top,
                vertices.kind[entered],
                vertices.type[entered],
                vertices.name[entered],
            ),
            *(site, of_largest(buffers.awaiting_stream, 0), cached_casts),
        ]
    ).astype(np.uint64)
    mixed = np.zeros(len(entry), np.uint64)
    for row in facts:
        mixed = (mixed ^ row) * np.uint64(0x9E3779B97F4A7C15) + (mixed >> np.uint64(29))
    _, examples, index = np.unique(mixed, return_index=True, return_inverse=True)
    names = [_name(heap, *facts[:, at].astype(np.int64).tolist()) for at in examples]
    ids = {name: at for at, name in enumerate(dict.fromkeys(names))}
    return list(ids), np.array([ids[name] for name in names], np.int32)[index]


def _largest_buffers(heap: Heap, parent: Array) -> Array:
    """For each child of the top, the row of the largest buffer below it, or -1."""
    head = graph.nearest_marked(parent, parent == len(heap))
    by_size = np.argsort(heap.buffers.size, kind="stable")
    largest = np.full(len(heap), -1)
    largest[head[heap.buffers.vertex[by_size]]] = by_size
    return largest


def _is_cached_by_autocast(heap: Heap, entered: Array, site: Array, size: Array) -> Array:
    """A cached cast's node keeps its float32 leaf, which is twice the size."""
    landmark = graph.padded(heap.site_rows.landmark, 0)[site]
    casts = size[landmark == heap.string_id("autocast")]
    return np.asarray(heap.is_accumulator[entered] & np.isin(size, 2 * casts))


def _name(heap: Heap, *facts: int) -> str:
    entry, on_top, kind, type_id, name_id, site, awaiting_stream, cached_by_autocast = facts
    name = heap.strings[name_id]
    if entry == ROOT_ENTRY:
        return FAILED_BACKWARD if kind == Kind.BACKWARD_QUEUE else name
    if not on_top:
        return NATIVE
    what = name if kind == Kind.CELL else f"{heap.strings[type_id]} {name}".strip()
    origin = heap.sites.origin(site)
    made_at = f" from {os.path.basename(origin.file)}:{origin.line}" if origin else ""
    if entry != NATIVE_ENTRY:
        return f"{CYCLE} through {what}{made_at}"

    landmark = heap.strings[heap.site_rows.landmark[site]] if site >= 0 else ""
    if kind not in (Kind.TENSOR, Kind.NODE, Kind.STORAGE, Kind.BLOCK):
        return f"<{what} held by {NATIVE}>"
    if awaiting_stream:
        return STREAM
    if cached_by_autocast or landmark in LANDMARKS:
        return LANDMARKS.get(landmark, AUTOCAST)
    if heap.moment.profiler_records_shapes and kind in (Kind.TENSOR, Kind.STORAGE):
        return PROFILER
    return f"{what}{made_at} held by {NATIVE}"
