"""Turns what is known of one holding into an Explanation."""

from functools import cached_property

import numpy as np

from graphtrace.advice import advise
from graphtrace.advice.case import Case
from graphtrace.explain import kept_at
from graphtrace.explain.chain import Chain, steps_spanned
from graphtrace.explain.origins import origins, place
from graphtrace.explain.subject import Subject
from graphtrace.heap import graph
from graphtrace.model import units
from graphtrace.model.finding import Explanation
from graphtrace.model.paths import Link
from graphtrace.model.places import Frame, Place
from graphtrace.model.verdict import Reason
from graphtrace.snapshots.schema import Array, Flag, Kind
from graphtrace.source.statements import Store

EDGES_LOOKED_AT = 64  # at each end of a chain


class Explainer:
    def __init__(self, subject: Subject, reason: Reason) -> None:
        self.subject, self.holding, self.reason = subject, subject.holding, reason
        self.paths, self.tree, self.heap = subject.paths, subject.tree, subject.heap

    def explain(self) -> Explanation:
        heap, subject = self.heap, self.subject
        lines, largest_sites = origins(heap, self.holding.vertices, by_nodes=subject.is_spent)
        end, summary = self._typical(largest_sites)
        steps = steps_spanned(heap.nodes.step[heap.row[subject.nodes]])
        chain = Chain(self.paths, self.holding, end, summary, 0 if subject.piles else steps)
        advice, kept = advise(self._case(chain, steps)), subject.kept
        return Explanation(
            subject.kind,
            chain.hops,
            chain.change_at,
            lines,
            self._saved_at(chain, end),
            kept and place(heap.sources, Frame(kept.file, kept.store.line, "", 0)),
            advice.cause,
            advice.fix,
            advice.fixed_line,
            advice.gradients,
        )

    def _case(self, chain: Chain, steps: int) -> Case:
        heap, tree, subject = self.heap, self.tree, self.subject
        store = subject.kept.store if subject.kept else None
        most = EDGES_LOOKED_AT
        edges = chain.edges[:most] + chain.edges[-most:] + chain.loop[:most]
        targets, container = tree.target[self.holding.edges], tree.source.item(subject.edge)
        has_container = container < tree.top
        leaves = self._leaves
        # Without steps: some parameter is reached by several passes, or the source says so.
        is_extended = heap.moment.step is None and len(leaves) > 2 * len(graph.distinct(leaves))
        return Case(
            reference=subject.reference,
            reason=self.reason,
            kind="graph" if self.reason.blames_graphs else subject.kind,
            store=store,
            maker=self._maker(),
            types={heap.type_of(tree.target[edge]) for edge in edges},
            hops={self.paths.hop(edge) for edge in edges},
            loop_has_saved_tensor=bool((tree.link[chain.loop] == Link.SAVED).any()),
            target_type=heap.type_of(targets[0]),
            container_type=heap.type_of(container) if has_container else "",
            is_mapping=has_container and bool(heap.vertices.flags[container] & Flag.MAPPING),
            piles=subject.piles,
            holds_tensors=bool((heap.vertices.kind[targets] == Kind.TENSOR).all()),
            holds_scalars=subject.holds_scalars,
            is_mostly_unused=subject.is_mostly_unused,
            needs_tensors=any(use.needs_tensors for use in subject.uses),
            chained=steps > 1 or is_extended or bool(store and store.reads_itself),
            has_one_leaf=steps > 2 and len(leaves) <= 2,
            link=self._link(),
            is_spent=subject.is_spent,
            has_run=subject.has_run,
            was_backpropagated=subject.lines_have_run,
            feeds_backward=subject.has_run
            and any(use.feeds_backward for use in subject.uses)
            and not (store and store.is_backpropagated),
            is_parameters=bool(heap.vertices.flags[targets[0]] & (Flag.MODULE | Flag.PARAMETER)),
            is_in_optimizer=subject.passes_through(Flag.OPTIMIZER),
            can_be_fixed=not subject.is_library_local
            and bool(heap.weight[self.holding.freed].any()),
            bound=subject.bound,
            cycle=subject.cycle,
            gc_enabled=heap.moment.gc_enabled,
            in_ipython=heap.moment.in_ipython,
        )

    def _maker(self) -> Store | None:
        """The statement that made one of a cycle's objects."""
        subject = self.subject
        types = [
            self.heap.type_of(self.tree.source[edge]) for edge in subject.loop[:EDGES_LOOKED_AT]
        ]
        found = kept_at.find_maker(
            self.heap, [t for t in types if t[:1].isupper()], subject.executed
        )
        return found.store if found else None

    def _typical(self, sites: Array | None) -> tuple[int, str]:
        """The nearest of the buffers that make up most of the largest origin, and their count."""
        heap, holding, subject = self.heap, self.holding, self.subject
        if holding.subject is not None:
            return holding.subject, ""
        if subject.is_spent or not len(subject.buffers):
            if not len(subject.nodes):
                return int(self.tree.target[holding.edges[0]]), ""
            nearest = subject.nodes[np.argsort(self.tree.distance[subject.nodes])[:3]]
            return int(nearest[-1]), f"{units.counted(len(subject.nodes), 'node')} in all"
        buffers = subject.buffers
        if sites is not None:
            of_origin = buffers[np.isin(heap.buffers.site[heap.row[buffers]], sites)]
            buffers = of_origin if 8 * heap.size[of_origin].sum() > subject.bytes else buffers
        sizes, counts = np.unique(heap.size[buffers], return_counts=True)
        size = sizes[np.argmax(sizes * counts)]
        alike = buffers[heap.size[buffers] == size]
        under_first = np.isin(self._heads(alike[:4096]), self.tree.target[holding.edges])
        choices = alike[:4096][under_first] if under_first.any() else alike
        times = f"{len(alike):,} × " if len(alike) > 1 else ""
        # Not the newest, if that is held directly: an older one shows how the others are kept.
        distance = self.tree.distance[choices]
        if (is_older := distance > distance.min() + 0.5).any() and not subject.facts.below_nodes[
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

    @cached_property
    def _leaves(self) -> Array:
        """The AccumulateGrad nodes that the nodes lead to, once for each edge."""
        targets = self.tree.target[self.tree.out_edges(self.subject.nodes)]
        return np.asarray(targets[self.heap.is_accumulator[targets]])

    def _link(self) -> str:
        if not any(pattern.is_linked for pattern in self.holding.patterns[:1]):
            return ""
        pattern, names = self.holding.patterns[0], []
        while pattern.children:
            pattern = max(pattern.children, key=lambda child: child.weight)
            names += [self.paths.hop(pattern.edge).label] * (pattern.link == Link.ATTRIBUTE)
        return max(names, key=names.count, default="")

    def _saved_at(self, chain: Chain, end: int) -> Place | None:
        saving = [edge for edge in chain.edges[-16:] if self.tree.link[edge] == Link.SAVED]
        edge = saving[-1] if saving else self.subject.facts.saving_edge[end]
        if edge < 0:
            return None
        site = self.subject.facts.site_of_node(self.tree.source.item(edge))
        return place(self.heap.sources, self.heap.sites.origin(site))
