"""Graph routines over edge lists. They know nothing of torch or Python's objects."""

import numpy as np
from scipy.sparse import csgraph, csr_array

from graphtrace.snapshots.schema import Array


def offsets(size: int, sorted_keys: Array) -> Array:
    """Where each key's run starts, and the last one ends."""
    starts = np.zeros(size + 1, np.int32)
    np.cumsum(np.bincount(sorted_keys, minlength=size), out=starts[1:])
    return starts


def runs(starts: Array, keys: Array) -> Array:
    """The positions in the runs of `keys`, one run after another."""
    if len(keys) == 1:
        return np.arange(starts[keys[0]], starts[keys[0] + 1])
    first = starts[keys]
    lengths = starts[keys + 1] - first
    shifts = np.repeat(first - np.cumsum(lengths) + lengths, lengths)
    return np.asarray(shifts + np.arange(len(shifts)))


def distinct(values: Array) -> Array:
    """np.unique, by sorting: its hashing is far slower on a million different integers."""
    ordered = np.sort(values)
    return np.asarray(ordered[np.diff(ordered, prepend=ordered[:1] - 1) != 0])


def padded(values: Array, last: int) -> Array:
    """With one more item, which is what the index -1, or the top of a tree, then reads."""
    return np.concatenate([values, np.array([last], values.dtype)])


class Groups:
    """The positions of each small integer in an array."""

    def __init__(self, keys: Array, size: int) -> None:
        self.order = np.argsort(keys.astype(np.uint16) if size < 1 << 16 else keys, kind="stable")
        self.starts = offsets(size, keys)

    def of(self, keys: list[int] | Array) -> Array:
        return np.asarray(self.order[runs(self.starts, np.asarray(keys, np.int64))])


def _matrix(size: int, sources: Array, targets: Array) -> csr_array:
    # This sums parallel edges, which SciPy's strong components must not be given.
    return csr_array((np.ones(len(sources)), (sources, targets)), shape=(size, size))


def reachable(size: int, sources: Array, targets: Array, starts: Array) -> Array:
    """A mask of `starts` and everything that they lead to."""
    reached = np.zeros(size + 1, bool)
    if len(starts):
        hub = np.full(len(starts), size, sources.dtype)
        matrix = _matrix(
            size + 1, np.concatenate([sources, hub]), np.concatenate([targets, starts])
        )
        reached[csgraph.breadth_first_order(matrix, size, return_predecessors=False)] = True
    return reached[:size]


def components(size: int, sources: Array, targets: Array, connection: str) -> Array:
    if not len(sources):
        return np.arange(size)
    matrix = _matrix(size, sources, targets)
    return np.asarray(csgraph.connected_components(matrix, connection=connection)[1])


def shortest_paths(
    starts: Array, sources: Array, targets: Array, costs: Array, root: int
) -> tuple[Array, Array]:
    """Each vertex's distance from `root`, and the edge that it is best reached by (-1 for none)."""
    size = len(starts) - 1
    matrix = csr_array((costs, targets, starts), shape=(size, size))
    distance = csgraph.dijkstra(matrix, indices=root)
    best = np.flatnonzero(distance[sources] + costs == distance[targets])[::-1]
    parent_edge = np.full(size, -1, np.int32)
    parent_edge[targets[best]] = best
    return distance, parent_edge


def nearest_marked(parent: Array, marked: Array) -> Array:
    """For each vertex of a tree, itself or its nearest marked ancestor; else the root.

    The root is its own parent. By pointer doubling, so a chain of a million takes twenty rounds.
    """
    found = np.where(marked, np.arange(len(parent), dtype=parent.dtype), parent)
    moving = np.flatnonzero(found[found] != found)
    while len(moving):
        further = found[found[moving]]
        found[moving] = further
        moving = moving[found[further] != further]
    return found


def union_downstream(size: int, sources: Array, targets: Array, own: list[int]) -> list[int]:
    """For each vertex, the union of the bit sets in `own` over all the vertices that lead to it."""
    component = components(size, sources, targets, "strong")
    sets = [0] * size
    for at, bits in zip(component.tolist(), own, strict=True):
        sets[at] |= bits
    between = component[sources] != component[targets]
    condensed = _matrix(size, component[sources[between]], component[targets[between]])
    starts, following = condensed.indptr.tolist(), condensed.indices.tolist()
    in_degree = np.bincount(condensed.indices, minlength=size)
    ready = np.flatnonzero((in_degree == 0) & (np.diff(condensed.indptr) > 0)).tolist()
    waiting = in_degree.tolist()
    for at in ready:
        for target in following[starts[at] : starts[at + 1]]:
            sets[target] |= sets[at]
            waiting[target] -= 1
            if not waiting[target]:
                ready.append(target)
    return [sets[at] for at in component.tolist()]
