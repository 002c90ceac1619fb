"""The best way to reach each vertex: through the user's own names, and around autograd graphs."""

import zlib
from enum import IntEnum
from functools import cached_property

import numpy as np

from graphtrace.heap import freeing, graph
from graphtrace.heap.entry_names import name_entries
from graphtrace.model.authors import Author
from graphtrace.model.paths import Link, Root
from graphtrace.snapshots.heap import Heap
from graphtrace.snapshots.schema import Array, Flag, Kind


class Entry(IntEnum):
    """Why a vertex is alive though no edge explains it."""

    ROOT = 0
    NATIVE = 1
    STUCK_CYCLE = 2
    GARBAGE = 3  # a cycle that the collector will free


LINK_COSTS = {
    Link.ATTRIBUTE: 1,
    Link.INDEX: 1.5,
    Link.KEY: 1.5,
    Link.ITEM: 2,
    Link.DICT_KEY: 8,
    Link.INNER: 300,
    Link.CLOSURE: 4,
    Link.CONTENT: 0.01,
    Link.GRAD_FN: 10_000,
    Link.NEXT: 1,
    Link.SAVED: 1,
    Link.DATA: 1,
    Link.PART: 50,
}
AUTHOR_COSTS = np.array([0, 1000, 1200, 1400])
OWN_FRAME_COST = 150  # they hold the user's step function
ENTRY_COST = 1e9
# Names that nobody would reach an object by, given another way. Most are IPython's.
DETOURS = {"__class__": 2000, "__self__": 200, "InteractiveTB": 2000, "last_execution_result": 2000}
DETOURS |= dict.fromkeys(("get_ipython", "exit", "quit"), 2000)
PLUMBING_TYPES = {"dict", "OrderedDict", "list", "tuple"}
PLUMBING_TYPES |= {"function", "method", "frame", "traceback"}


class Tree:
    """The heap's edges, then one ENTRY edge from the vertex `top` for each entry."""

    def __init__(self, heap: Heap) -> None:
        self.heap, self.top = heap, len(heap)
        self.first_entry = len(heap.edges.source)
        self.entered, self.entry = self._entries()
        count = len(self.entered)

        def extended(column: Array, tail: Array | int) -> Array:
            return np.concatenate([column, np.broadcast_to(tail, count).astype(column.dtype)])

        self.source = extended(heap.edges.source, self.top)
        self.target = extended(heap.edges.target, self.entered)
        self.link = extended(heap.edges.link, Link.ENTRY)
        self.starts = graph.offsets(self.top + 1, self.source)
        self.distance, self.parent_edge = graph.shortest_paths(
            self.starts, self.source, self.target, self._costs(), self.top
        )
        self.parent = graph.padded(self.source[self.parent_edge[:-1]], self.top)

        self.roots, root_of_entry = name_entries(heap, self.entered, self.entry, self.parent)
        self.strings = heap.strings + list(map(str, self.roots))
        self.label = extended(heap.edges.label, len(heap.strings) + root_of_entry)

    def root_of(self, entry_edge: int) -> Root:
        return self.roots[int(self.label[entry_edge]) - len(self.heap.strings)]

    def entry_of(self, edge: int) -> Entry | None:
        return Entry(self.entry[edge - self.first_entry]) if edge >= self.first_entry else None

    def out_edges(self, vertices: Array) -> Array:
        return graph.runs(self.starts, vertices)

    def edges_down_to(self, edge: int, most: int | None = None) -> list[int]:
        """The best path that ends with `edge`, or its last `most` edges."""
        edges = [edge]
        while edges[-1] < self.first_entry and len(edges) != most:
            edges.append(self.parent_edge.item(self.source.item(edges[-1])))
        return edges[::-1]

    def is_below(self, marked: Array) -> Array:
        """A mask of the marked vertices and their descendants."""
        return np.asarray(
            graph.nearest_marked(self.parent, graph.padded(marked, False)) != self.top
        )[:-1]

    def freed(self, dropped: Array) -> Array:
        """The vertices that die if these edges go and the collector then runs."""
        present = np.ones(len(self.source), bool)
        present[dropped] = False
        present &= ~self.is_passing
        entry_stays, present = present[self.first_entry :], present[: self.first_entry]
        held = self.entered[entry_stays & (self.entry <= Entry.NATIVE)]
        broken = np.zeros(self.top, bool)
        broken[self.entered[~entry_stays & (self.entry > Entry.NATIVE)]] = True
        alive = freeing.survivors(self.heap, held, present & ~broken[self.heap.edges.target])
        counted = ~self.is_garbage | self.is_below(broken) if broken.any() else ~self.is_garbage
        return np.flatnonzero(counted & ~alive)

    @cached_property
    def is_passing(self) -> Array:
        """A mask of edges from a running library function to what also has a better name.

        An op's arguments, or IPython's view of a cell's globals, are nobody's to drop.
        """
        vertices = self.heap.vertices
        is_call = (vertices.kind == Kind.FRAME) & (vertices.author != Author.USER)
        is_passing = graph.padded(is_call, False)[self.source]
        is_passing[self.parent_edge[:-1]] = False
        return np.asarray(is_passing)

    @cached_property
    def is_garbage(self) -> Array:
        return np.asarray(self.distance[:-1] >= Entry.GARBAGE * ENTRY_COST)

    def _entries(self) -> tuple[Array, Array]:
        heap, edges = self.heap, self.heap.edges
        is_root = heap.has(Flag.ROOT)
        held = np.flatnonzero(is_root | (heap.vertices.unseen > 0))
        entry = np.where(is_root[held], Entry.ROOT, Entry.NATIVE)
        alive = graph.reachable(len(heap), edges.source, edges.target, held)
        if alive.all():
            return held, entry

        orphaned = np.flatnonzero(~alive[edges.target])
        component, looping, stuck = freeing.cycles(heap, orphaned)
        status = np.full(len(heap), Entry.NATIVE)  # by component; NATIVE if a thread just let go
        status[component[edges.target[looping]]] = Entry.GARBAGE
        source, target = component[edges.source[orphaned]], component[edges.target[orphaned]]
        status[target[source != target]] = -1
        status[component[edges.target[stuck]]] = Entry.STUCK_CYCLE

        members = np.flatnonzero(~alive & (status[component] >= 0))
        members = members[np.argsort(self._cycle_ranks(members, looping), kind="stable")]
        heads = members[np.unique(component[members], return_index=True)[1]]
        return np.concatenate([held, heads]), np.concatenate([entry, status[component[heads]]])

    def _cycle_ranks(self, members: Array, looping: Array) -> Array:
        """Lowest for the member that best names its cycle, whatever the addresses are."""
        heap, edges = self.heap, self.heap.edges
        by_name = np.zeros(len(heap), bool)
        named = np.isin(edges.link[looping], (Link.ATTRIBUTE, Link.CONTENT))
        by_name[edges.source[looping[named]]] = True
        types, type_index = np.unique(heap.vertices.type[members], return_inverse=True)
        names = [heap.strings[each] for each in types]
        rank = [
            (name in PLUMBING_TYPES) * 2 + zlib.crc32(ascii(name).encode()) / 2**32
            for name in names
        ]
        return np.asarray(np.array(rank)[type_index] + 4 * ~by_name[members])

    def _costs(self) -> Array:
        heap, edges = self.heap, self.heap.edges
        costs = np.array([LINK_COSTS[Link(at)] for at in range(Link.ENTRY)], float)[edges.link]

        # A little noise from the name breaks ties the same way in every snapshot.
        named = np.flatnonzero((edges.link == Link.ATTRIBUTE) | (edges.link == Link.KEY))
        by_label = np.zeros(len(heap.strings))
        for label in np.flatnonzero(np.bincount(edges.label[named])).tolist():
            text = heap.strings[label]
            penalty = DETOURS.get(text, 2 * text.startswith("_"))
            by_label[label] = penalty + zlib.crc32(ascii(text).encode()) / 2**36
        costs[named] += by_label[edges.label[named]]

        # model.head.weight comes before optimizer.param_groups[0]['params'][3], however deep it is.
        flags = heap.vertices.flags[edges.target]
        into_module = np.flatnonzero(flags & (Flag.MODULE | Flag.PARAMETER))
        link, is_module = edges.link[into_module], flags[into_module] & Flag.MODULE != 0
        costs[into_module[(link == Link.ATTRIBUTE) | (link == Link.INDEX) & is_module]] /= 8
        costs[into_module[(link != Link.ATTRIBUTE) & ~is_module]] += 20
        if heap.vertices.bound.any():
            costs[heap.vertices.bound[edges.source] > 0] += 4

        is_frame = heap.vertices.kind[self.entered] == Kind.FRAME
        authors = heap.vertices.author[self.entered]
        is_own_frame = is_frame & (authors == Author.OURSELVES)
        root_costs = np.where(is_own_frame, OWN_FRAME_COST, AUTHOR_COSTS[authors]) + 1.0
        # Outermost first. A library's inner calls mostly have as arguments what an outer one keeps.
        for_each_frame = np.where(authors == Author.LIBRARY, 1.5, 0.25)
        root_costs += is_frame * (1 + np.minimum(np.cumsum(is_frame), 100) * for_each_frame)
        root_costs[heap.vertices.kind[self.entered] == Kind.BACKWARD_QUEUE] = ENTRY_COST / 2
        entry_costs = np.where(self.entry == Entry.ROOT, root_costs, self.entry * ENTRY_COST)
        return np.concatenate([costs, entry_costs])
