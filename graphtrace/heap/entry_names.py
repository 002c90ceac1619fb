"""Roots for the vertices that no edge explains. A torch mechanism is named only on evidence."""

import os

import numpy as np

from graphtrace.heap import graph
from graphtrace.model.paths import Anchorage, Root
from graphtrace.snapshots.heap import Heap
from graphtrace.snapshots.schema import Array, Kind

LANDMARKS = {"autocast": Anchorage.AUTOCAST, "cublas": Anchorage.CUBLAS}
ROOT_ENTRY, NATIVE_ENTRY = 0, 1


def name_entries(
    heap: Heap, entered: Array, entry: Array, parent: Array
) -> tuple[list[Root], Array]:
    """The roots, and each entry's index among them. Entries of one shape and origin share one."""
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
    names = [_root(heap, *facts[:, at].astype(np.int64).tolist()) for at in examples]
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


def _root(heap: Heap, *facts: int) -> Root:
    entry, on_top, kind, type_id, name_id, site, awaiting_stream, cached_by_autocast = facts
    name, type_name = heap.strings[name_id], "" if kind == Kind.CELL else heap.strings[type_id]
    if entry == ROOT_ENTRY:
        is_queue = kind == Kind.BACKWARD_QUEUE
        return Root(Anchorage.FAILED_BACKWARD) if is_queue else Root(Anchorage.NAME, name)
    if not on_top:
        return Root(Anchorage.NATIVE_SHARE)
    origin = heap.sites.origin(site)
    file, line = (os.path.basename(origin.file), origin.line) if origin else ("", 0)
    if entry != NATIVE_ENTRY:
        return Root(Anchorage.CYCLE, name, type_name, file, line)

    landmark = heap.strings[heap.site_rows.landmark[site]] if site >= 0 else ""
    if kind not in (Kind.TENSOR, Kind.NODE, Kind.STORAGE, Kind.BLOCK):
        return Root(Anchorage.NATIVE_OBJECT, name, type_name)
    if awaiting_stream:
        return Root(Anchorage.STREAM)
    if cached_by_autocast or landmark in LANDMARKS:
        return Root(LANDMARKS.get(landmark, Anchorage.AUTOCAST))
    if heap.moment.profiler_records_shapes and kind in (Kind.TENSOR, Kind.STORAGE):
        return Root(Anchorage.PROFILER)
    return Root(Anchorage.NATIVE, name, type_name, file, line)
