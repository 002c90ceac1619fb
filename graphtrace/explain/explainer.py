"""Gathers the evidence about one holding, and turns it into an Explanation."""

from functools import cached_property

import numpy as np

from graphtrace.advice import advise
from graphtrace.advice.case import HOOKS, Case
from graphtrace.explain.chain import Chain, steps_spanned
from graphtrace.explain.kept_at import Reference, find_store
from graphtrace.explain.origins import origins, place
from graphtrace.heap import graph
from graphtrace.heap.holdings import Holding
from graphtrace.heap.paths import ANY_ITEM, Paths
from graphtrace.heap.tree import Entry
from graphtrace.model import units
from graphtrace.model.finding import Explanation, Place
from graphtrace.snapshots.schema import Array, Flag, Kind, Link
from graphtrace.snapshots.sites import Frame

# With fewer bytes than this for each node, the nodes are the story.
BYTES_PER_SPENT_NODE = 64


class Evidence:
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


class Explainer:
    def __init__(self, evidence: Evidence, holding: Holding, only_nodes_grow: bool | None) -> None:
        self.evidence, self.holding = evidence, holding
        self.paths, self.tree, self.heap = evidence.paths, evidence.tree, evidence.heap
        vertices, heap = holding.vertices, evidence.heap
        self.buffers = vertices[heap.size[vertices] > 0]
        self.nodes = vertices[heap.is_node[vertices]]
        self.bytes = int(heap.size[self.buffers].sum())
        is_spent = self.bytes < BYTES_PER_SPENT_NODE * len(self.nodes)
        self.is_spent = is_spent if only_nodes_grow is None else only_nodes_grow
        self.entry = self.tree.entry_of(int(holding.edges[0]))

    def explain(self) -> Explanation:
        heap, holding = self.heap, self.holding
        lines = origins(heap, holding.vertices, by_nodes=self.is_spent)
        sites = [line.pop("sites") for line in lines]
        end, summary = self._typical(sites[0] if sites else None)
        steps = steps_spanned(heap.nodes.step[heap.row[self.nodes]])
        piles = self._piles()
        chain = Chain(self.paths, holding, end, summary, 0 if piles else steps)
        kind = self._kind()
        reference = self._reference(chain)
        passes = self._passes(chain)
        # A hook's cycle is closed where the hook is registered.
        is_hook_cycle = bool(chain.loop and passes & HOOKS)
        stored = (
            Reference(["", ".…", "._backward_hooks", ANY_ITEM], "") if is_hook_cycle else reference
        )
        kept = find_store(heap, stored, piles, kind == "graph", self._made_at(), self._executed())
        targets = self.tree.target[holding.edges]
        node_sites = heap.nodes.site[heap.row[self.nodes]]
        advice = advise(
            Case(
                reference,
                kind,
                kept and kept[1],
                passes,
                piles,
                holds_tensors=bool((heap.vertices.kind[targets] == Kind.TENSOR).all()),
                chained=steps > 1 or self._is_extended(kept is not None and kept[1].reads_itself),
                has_one_leaf=steps > 2 and len(self._leaves) <= 2,
                link=self._link(),
                is_spent=self.is_spent,
                was_backpropagated=bool(
                    heap.site_rows.backpropagated[node_sites[node_sites >= 0]].any()
                ),
                is_parameters=bool(
                    heap.vertices.flags[targets[0]] & (Flag.MODULE | Flag.PARAMETER)
                ),
                bound=bound_of(self.paths, holding),
                cycle=self._cycle(),
                gc_enabled=heap.moment.gc_enabled,
                in_ipython=heap.string_id("user_ns_hidden") >= 0,
            )
        )
        kept_at = kept and place(heap.sources, Frame(kept[0], kept[1].line, "", 0))
        return Explanation(
            *(kind, chain.hops, chain.change_at, lines, self._saved_at(chain, end), kept_at),
            *(advice.cause, advice.fix, advice.fixed_line, advice.gradients),
        )

    def _cycle(self) -> str | None:
        if self.entry not in (Entry.STUCK_CYCLE, Entry.GARBAGE):
            return None
        if self.entry == Entry.GARBAGE:
            return "garbage"
        is_frozen = self.heap.vertices.flags[self.tree.target[self.holding.edges]] & Flag.FROZEN
        return "frozen" if is_frozen.any() and not len(self.nodes) else "stuck"

    def _kind(self) -> str:
        size = self.heap.size[self.buffers]
        if self._cycle():
            return "cycle"
        in_graph = size[self.evidence.in_graph[self.buffers]].sum()
        if len(self.nodes) and (self.is_spent or 2 * in_graph > self.bytes):
            return "graph"
        used = self.evidence.used[self.buffers]
        return "view" if 2 * size[(used > 0) & (2 * used < size)].sum() > self.bytes else "tensor"

    def _typical(self, sites: Array | None) -> tuple[int, str]:
        """The nearest of the buffers that make up most of the largest origin, and their count."""
        heap, holding = self.heap, self.holding
        if holding.subject is not None:
            return holding.subject, ""
        if self.is_spent or not len(self.buffers):
            if not len(self.nodes):
                return int(self.tree.target[holding.edges[0]]), ""
            nearest = self.nodes[np.argsort(self.tree.distance[self.nodes])[:3]]
            return int(nearest[-1]), f"{units.counted(len(self.nodes), 'node')} in all"
        buffers = self.buffers
        if sites is not None:
            of_origin = buffers[np.isin(heap.buffers.site[heap.row[buffers]], sites)]
            buffers = of_origin if 8 * heap.size[of_origin].sum() > self.bytes else buffers
        sizes, counts = np.unique(heap.size[buffers], return_counts=True)
        size = sizes[np.argmax(sizes * counts)]
        alike = buffers[heap.size[buffers] == size]
        under_first = np.isin(self._heads(alike[:4096]), self.tree.target[holding.edges])
        choices = alike[:4096][under_first] if under_first.any() else alike
        times = f"{len(alike):,} × " if len(alike) > 1 else ""
        # Not the newest, if that is held directly: an older one shows how the others are kept.
        distance = self.tree.distance[choices]
        if (is_older := distance > distance.min() + 0.5).any() and not self.evidence.below_nodes[
            choices
        ].all():
            choices, distance = choices[is_older], distance[is_older]
        return int(choices[np.argmin(distance)]), times + units.size(size)

    def _heads(self, vertices: Array) -> Array:
        if len(self.holding.paths) == 1:
            return vertices
        is_target = np.zeros(self.tree.top + 1, bool)
        is_target[self.tree.target[self.holding.edges]] = True
        return np.asarray(graph.nearest_marked(self.tree.parent, is_target)[vertices])

    def _piles(self) -> bool:
        """Whether the first path is many items of a container that can grow."""
        edges, tree = self.holding.edges, self.tree
        if self.holding.subject is not None:
            return False
        if not Link.INDEX <= tree.link[edges[0]] <= Link.INNER:
            return "*" in self.paths.common_token(edges)  # numbered attributes
        sources = tree.source[edges]
        if self.heap.type_of(sources[0]) == "tuple":
            return len(edges) > 8 * len(graph.distinct(sources))
        return len(edges) > len(graph.distinct(sources))

    @cached_property
    def _leaves(self) -> Array:
        """The AccumulateGrad nodes that the nodes lead to, once for each edge."""
        targets = self.tree.target[self.tree.out_edges(self.nodes)]
        return np.asarray(targets[self.heap.is_accumulator[targets]])

    def _link(self) -> str:
        if not any(pattern.is_linked for pattern in self.holding.patterns[:1]):
            return ""
        pattern, names = self.holding.patterns[0], []
        while pattern.children:
            pattern = max(pattern.children, key=lambda child: child.weight)
            names += [self.paths.token(pattern.edge)] * (pattern.link == Link.ATTRIBUTE)
        return max(names, key=names.count, default="")

    def _is_extended(self, reads_itself: bool) -> bool:
        """Without steps: some parameter is reached by several passes, or the source says so."""
        leaves = self._leaves
        is_update = self.heap.moment.step is None and len(leaves) > 2 * len(graph.distinct(leaves))
        return bool(is_update or reads_itself)

    def _reference(self, chain: Chain) -> Reference:
        """For a cycle, the named reference in its loop."""
        tree, paths, edges = self.tree, self.paths, self.holding.edges
        if chain.loop:
            edges = np.array([chain.loop_reference])
        tokens = paths.tokens(edges)
        if chain.loop and not paths.is_cell[tree.source[edges[0]]]:
            tokens.insert(1, ".…")  # an attribute of some object, not a variable
        return Reference(tokens, self._owner_type(int(edges[0])))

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

    def _passes(self, chain: Chain) -> set[str]:
        tree = self.tree
        below = chain.edges[:64] + chain.edges[-64:] + chain.loop[:64]
        found = {self.heap.type_of(tree.target[edge]) for edge in below}
        found |= {self.paths.token(edge) for edge in below}
        if (tree.link[chain.loop] == Link.SAVED).any():
            found.add("saved")
        return found

    def _made_at(self) -> tuple[Frame, ...]:
        edges = self.tree.out_edges(self.tree.target[self.holding.edges[-1:]])
        for node in self.tree.target[edges[self.tree.link[edges] == Link.GRAD_FN]].tolist():
            return self.heap.sites.stack(self.evidence.site_of_node(node))
        return ()

    def _executed(self) -> set[Frame]:
        heap = self.heap
        sites = np.concatenate(
            [heap.buffers.site[heap.row[self.buffers]], heap.nodes.site[heap.row[self.nodes]]]
        )
        return {
            frame for site in graph.distinct(sites).tolist() for frame in heap.sites.stack(site)
        }

    def _saved_at(self, chain: Chain, end: int) -> Place | None:
        saving = [edge for edge in chain.edges[-16:] if self.tree.link[edge] == Link.SAVED]
        edge = saving[-1] if saving else self.evidence.saving_edge[end]
        if edge < 0:
            return None
        site = self.evidence.site_of_node(self.tree.source.item(edge))
        return place(self.heap.sources, self.heap.sites.origin(site))


def bound_of(paths: Paths, holding: Holding) -> int | None:
    """The most items that the first path's container can hold, where that is visible."""
    source = paths.tree.source.item(holding.edges[0])
    if source < paths.tree.top and paths.is_silent[paths.tree.parent_edge[source]]:
        source = paths.tree.parent.item(source)
    return int(paths.heap.vertices.bound[source]) or None if source < paths.tree.top else None
