"""What one holding is, and what the source does with it. The judge and the advice both ask."""

from functools import cached_property

import numpy as np

from graphtrace.advice.case import HOOKS, Cycle
from graphtrace.advice.reference import Reference
from graphtrace.explain import kept_at
from graphtrace.explain.chain import loop_edges, named_edge
from graphtrace.heap import graph
from graphtrace.heap.holdings import Holding
from graphtrace.heap.paths import Paths
from graphtrace.heap.tree import Entry
from graphtrace.model.authors import Author
from graphtrace.model.paths import Hop, Link, Path
from graphtrace.model.places import Frame
from graphtrace.snapshots.schema import Array, Flag, Kind
from graphtrace.source.uses import Use

# With fewer bytes than this for each node, the nodes are the story.
BYTES_PER_SPENT_NODE = 64
TENSOR_HOOKS = Hop(Link.ATTRIBUTE, "_backward_hooks"), Hop(Link.ITEM)


class HeapFacts:
    """What holds for the whole heap, worked out once for all its holdings."""

    def __init__(self, paths: Paths) -> None:
        self.paths, self.tree, self.heap = paths, paths.tree, paths.heap

    @cached_property
    def saving_edge(self) -> Array:
        """By buffer vertex: an edge by which a node saves it, or -1."""
        heap = self.heap
        edges = np.flatnonzero(heap.edges.link == Link.SAVED)
        edges = edges[heap.vertices.kind[heap.edges.target[edges]] == Kind.TENSOR]
        found = np.full(len(heap) + 1, -1)
        found[heap.tensors.buffer[heap.row[heap.edges.target[edges]]]] = edges
        return found

    @cached_property
    def below_nodes(self) -> Array:
        return self.tree.is_below(self.heap.is_node)

    @cached_property
    def in_graph(self) -> Array:
        return np.asarray(self.below_nodes | (self.saving_edge[:-1] >= 0))

    @cached_property
    def used(self) -> Array:
        """By buffer vertex: the bytes that tensors use, less a base that only its views hold."""
        heap, tree = self.heap, self.tree
        reached_by = tree.link[tree.parent_edge[heap.tensors.vertex]]
        is_base = tree.label[tree.parent_edge[heap.tensors.vertex]] == heap.string_id("_base")
        used = np.where((reached_by == Link.PART) & is_base, 0, heap.tensors.used)
        return np.bincount(heap.tensors.buffer + 1, used, len(heap) + 1)[1:]

    def site_of_node(self, vertex: int) -> int:
        heap = self.heap
        return (
            int(heap.nodes.site[heap.row[vertex]])
            if vertex < len(heap) and heap.is_node[vertex]
            else -1
        )


class Subject:
    def __init__(self, facts: HeapFacts, holding: Holding, only_nodes_grow: bool = False) -> None:
        self.facts, self.holding, self._only_nodes_grow = facts, holding, only_nodes_grow
        self.paths, self.tree, self.heap = facts.paths, facts.tree, facts.heap
        self.edge = int(holding.edges[0])

    @cached_property
    def buffers(self) -> Array:
        return np.asarray(self.holding.vertices[self.heap.size[self.holding.vertices] > 0])

    @cached_property
    def nodes(self) -> Array:
        return np.asarray(self.holding.vertices[self.heap.is_node[self.holding.vertices]])

    @cached_property
    def op_rows(self) -> Array:
        """The rows of its nodes, less AccumulateGrad, which every pass shares."""
        return np.asarray(self.heap.row[self.nodes[~self.heap.is_accumulator[self.nodes]]])

    @cached_property
    def bytes(self) -> int:
        return int(self.heap.size[self.buffers].sum())

    @property
    def is_spent(self) -> bool:
        return self._only_nodes_grow or self.bytes < BYTES_PER_SPENT_NODE * len(self.nodes)

    @property
    def has_run(self) -> bool:
        """Backward has been through it. Only nodes that allocate show that, so a share will do."""
        rows = self.op_rows[self.heap.nodes.site[self.op_rows] >= 0]
        return bool(8 * np.count_nonzero(self.heap.nodes.ran[rows]) > len(rows))

    @property
    def lines_have_run(self) -> bool:
        sites = self.heap.nodes.site[self.op_rows]
        return bool(self.heap.site_rows.backpropagated[sites[sites >= 0]].any())

    @cached_property
    def route(self) -> Array:
        """The vertices from its root down to its first reference's target."""
        return np.asarray(self.tree.target[self.tree.edges_down_to(self.edge)])

    @cached_property
    def frame(self) -> int | None:
        """The running function whose local it hangs from, unless through a global or a closure."""
        root = int(self.route[0])
        is_local = self.heap.vertices.kind[root] == Kind.FRAME
        is_local &= not (self.heap.vertices.kind[self.route] == Kind.NAMESPACE).any()
        return root if is_local else None

    @property
    def is_lent(self) -> bool:
        """It has a local's name, but some library's call keeps it, as `trainer.fit(Net())` does."""
        if self.frame is None or self.is_library_local:
            return False
        if self.heap.vertices.author[self.frame] != Author.USER:
            return True
        tree, edges = self.tree, self.heap.edges
        roots = tree.entered[tree.entry == Entry.ROOT]
        # Frames are numbered from the outermost.
        roots = roots[(self.heap.vertices.kind[roots] != Kind.FRAME) | (roots < self.frame)]
        reached = graph.reachable(len(self.heap), edges.source, edges.target, roots)
        return bool(reached[self.route[1:2]].any())

    @property
    def is_library_local(self) -> bool:
        """It belongs to a library's running call, and to no object that has a life of its own."""
        vertices, route = self.heap.vertices, self.route
        if self.frame is None or vertices.author[self.frame] in (Author.USER, Author.OURSELVES):
            return False
        is_users_cell = (vertices.kind[route] == Kind.CELL) & (
            vertices.author[route] == Author.USER
        )
        return not is_users_cell.any() and not (self.kept and not self.reference.is_variable)

    def passes_through(self, flag: Flag) -> bool:
        return bool((self.heap.vertices.flags[self.route[:-1]] & flag).any())

    @cached_property
    def cycle(self) -> Cycle | None:
        entry = self.tree.entry_of(self.edge)
        if entry != Entry.STUCK_CYCLE:
            return Cycle.GARBAGE if entry == Entry.GARBAGE else None
        is_frozen = self.heap.vertices.flags[self.tree.target[self.holding.edges]] & Flag.FROZEN
        return Cycle.FROZEN if is_frozen.any() and not len(self.nodes) else Cycle.STUCK

    @cached_property
    def loop(self) -> list[int]:
        return loop_edges(self.paths, self.tree.target.item(self.edge)) if self.cycle else []

    @cached_property
    def kind(self) -> str:
        if self.cycle:
            return "cycle"
        unused = self._bytes_mostly_unused
        if len(self.nodes) and (self.is_spent or 2 * self._bytes_outside_graphs < self.bytes):
            return "graph"
        # A scalar with a graph may also keep a buffer. Dropping the graph is then part of the fix.
        is_waste = 2 * (self._bytes_outside_graphs - unused) < self.bytes
        if is_waste and len(self.op_rows) >= len(self._outside_graphs) / 2:
            return "graph"
        return "view" if 2 * unused > self.bytes else "tensor"

    @cached_property
    def _outside_graphs(self) -> Array:
        """The buffers that would stay if its graphs went."""
        return np.asarray(self.buffers[~self.facts.in_graph[self.buffers]])

    @cached_property
    def _bytes_outside_graphs(self) -> int:
        return int(self.heap.size[self._outside_graphs].sum())

    @cached_property
    def _bytes_mostly_unused(self) -> int:
        size, used = self.heap.size[self._outside_graphs], self.facts.used[self._outside_graphs]
        return int(size[(used > 0) & (2 * used < size)].sum())

    @property
    def is_mostly_unused(self) -> bool:
        """Of what would stay if its graphs went."""
        return 2 * self._bytes_mostly_unused > self._bytes_outside_graphs

    @cached_property
    def holds_scalars(self) -> bool:
        """Most of the tensors that it names, and most of their bytes, are single numbers."""
        heap, vertices = self.heap, self.holding.vertices
        tensors = vertices[(heap.vertices.kind[vertices] == Kind.TENSOR)]
        rows = heap.row[tensors[~self.facts.below_nodes[tensors]]]
        scalars = rows[heap.tensors.shape[rows] == 0]
        behind = heap.size[graph.distinct(heap.tensors.buffer[scalars])].sum()
        return bool(2 * len(scalars) > len(rows) and 2 * behind > self._bytes_outside_graphs)

    @property
    def holds_arrays(self) -> bool:
        """Its memory is reached through NumPy arrays, as after tensor.numpy()."""
        vertices = self.holding.vertices
        is_array = self.heap.vertices.kind[vertices] == Kind.ARRAY
        return bool(
            2 * np.count_nonzero(is_array & (self.heap.size[vertices] == 0)) >= len(self.buffers)
        )

    @cached_property
    def piles(self) -> bool:
        """Whether the first path is many items of a container that can grow."""
        edges, tree = self.holding.edges, self.tree
        if self.holding.subject is not None or self.edge >= tree.first_entry:
            return False
        if not Link.INDEX <= tree.link[edges[0]] <= Link.INNER:
            return self.paths.common_hop(edges) != self.paths.hop(self.edge)  # numbered attributes
        sources = tree.source[edges]
        if self.heap.type_of(sources[0]) == "tuple":
            return len(edges) > 8 * len(graph.distinct(sources))
        return len(edges) > len(graph.distinct(sources))

    @property
    def bound(self) -> int | None:
        """The most items that the first path's container can hold, where that is visible."""
        tree, source = self.tree, self.tree.source.item(self.edge)
        if source < tree.top and self.paths.is_silent[tree.parent_edge[source]]:
            source = tree.parent.item(source)
        return int(self.heap.vertices.bound[source]) or None if source < tree.top else None

    @cached_property
    def reference(self) -> Reference:
        """For a cycle, the named reference in its loop."""
        if not self.loop:
            return Reference(self.paths.path(self.holding.edges), self._owner_type(self.edge))
        edge = named_edge(self.paths, self.loop)
        is_attribute = not self.paths.is_cell[self.tree.source[edge]]
        return Reference(self.paths.path(np.array([edge])), self._owner_type(edge), is_attribute)

    @cached_property
    def kept(self) -> kept_at.Kept | None:
        stored = self.reference
        if HOOKS.intersection(
            map(self.paths.hop, self.loop)
        ):  # closed where the hook is registered
            stored = Reference(Path(stored.path.root, TENSOR_HOOKS), "", is_attribute=True)
        has_graph = self.kind == "graph"
        return kept_at.find_store(
            self.heap, stored, self.piles, has_graph, self._made_at(), self.executed
        )

    @cached_property
    def uses(self) -> list[Use]:
        return kept_at.uses_of(self.heap, self.reference, self.kept, self.executed)

    @cached_property
    def executed(self) -> set[Frame]:
        heap = self.heap
        sites = np.concatenate(
            [heap.buffers.site[heap.row[self.buffers]], heap.nodes.site[heap.row[self.nodes]]]
        )
        return {
            frame for site in graph.distinct(sites).tolist() for frame in heap.sites.stack(site)
        }

    def _made_at(self) -> tuple[Frame, ...]:
        edges = self.tree.out_edges(self.tree.target[self.holding.edges[-1:]])
        for node in self.tree.target[edges[self.tree.link[edges] == Link.GRAD_FN]].tolist():
            return self.heap.sites.stack(self.facts.site_of_node(node))
        return ()

    def _owner_type(self, edge: int) -> str:
        """The type of the object that has the path's last name, or of a cache or queue."""
        tree, found = self.tree, False
        for each in reversed(tree.edges_down_to(edge, most=8)):
            source = tree.source.item(each)
            if source == tree.top:
                break
            found |= tree.link[each] == Link.ATTRIBUTE
            name = self.heap.type_of(source)
            is_part = (
                self.paths.is_silent[tree.parent_edge[source]] and not self.heap.is_node[source]
            )
            if name == "_lru_cache_wrapper" or found and (not is_part or name.endswith("Backward")):
                return self.heap.name_of(source) or name  # a class has a name of its own
        return ""
