"""What survives when references go: reference counts first, then Python's collector."""

import numpy as np

from graphtrace.heap import graph
from graphtrace.snapshots.heap import Heap
from graphtrace.snapshots.schema import Array, Flag, Sight


def cycles(heap: Heap, edges: Array) -> tuple[Array, Array, Array]:
    """Each vertex's strong component over `edges`, the edges in cycles, and those in stuck ones.

    The collector frees a cycle only if it sees every edge of it, and no part of it is frozen: one
    reference that it cannot explain keeps its target, and so the whole cycle.
    """
    source, target = heap.edges.source[edges], heap.edges.target[edges]
    component = graph.components(len(heap), source, target, "strong")
    inside = component[source] == component[target]
    edges, source, target = edges[inside], source[inside], target[inside]

    sight = heap.edges.sight[edges]
    native_owners = np.bincount(target[sight != Sight.SEEN], minlength=len(heap))
    hidden = (sight == Sight.HIDDEN) | heap.has(Flag.FROZEN)[target]
    hidden |= (sight == Sight.SEEN_IF_SOLE_OWNER) & (native_owners[target] > 1)
    hidden |= (sight == Sight.SEEN_IF_SOURCE_UNOWNED) & (native_owners[source] > 0)
    stuck = np.zeros(len(heap), bool)
    stuck[component[target[hidden]]] = True
    return component, edges, edges[stuck[component[target]]]


def survivors(heap: Heap, held: Array, present: Array) -> Array:
    """A mask of what stays alive, given what is held from outside and a mask of the edges left."""
    source, target = heap.edges.source[present], heap.edges.target[present]
    alive = graph.reachable(len(heap), source, target, held)
    orphaned = np.flatnonzero(present & ~alive[heap.edges.target])
    stuck = cycles(heap, orphaned)[2]
    source, target = heap.edges.source[orphaned], heap.edges.target[orphaned]
    return np.asarray(alive | graph.reachable(len(heap), source, target, heap.edges.target[stuck]))
