"""What one holder of host memory is, and its finding."""

from functools import cached_property

import numpy as np

from graphtrace.advice import advise
from graphtrace.advice.case import Case
from graphtrace.advice.reference import Reference
from graphtrace.explain import kept_at
from graphtrace.explain.chain import Chain
from graphtrace.explain.diagnosis import fingerprint
from graphtrace.explain.origins import place
from graphtrace.heap.holdings import Holding
from graphtrace.heap.host import HostHolder, HostHolders
from graphtrace.model import units
from graphtrace.model.authors import Author
from graphtrace.model.finding import ChainHop, Explanation, FindingRecord
from graphtrace.model.host import HOST, Cache, Cause
from graphtrace.model.paths import ANY_ITEM, Anchorage, Hop, Link, Path, Root
from graphtrace.model.places import Frame
from graphtrace.model.verdict import Reason
from graphtrace.snapshots.schema import Flag, Kind

FIGURE_MAKERS = ("figure", "subplots", "subplot_mosaic")
NATIVE_PATH = Path(Root(Anchorage.NATIVE_SHARE))


class HostSubject:
    def __init__(self, holders: HostHolders, holder: HostHolder, piles: bool) -> None:
        self.holders, self.holder, self.piles = holders, holder, piles
        self.heap, self.tree = holders.heap, holders.paths.tree
        self.edges = self.tree.edges_down_to(holder.edge)
        self.route = self.tree.target[self.edges]
        self.path = holder.items_path if piles else holder.path

    @property
    def root_author(self) -> Author:
        return Author(self.heap.vertices.author[self.route[0]])

    @property
    def is_local(self) -> bool:
        return bool(self.heap.vertices.kind[self.route[0]] == Kind.FRAME)

    @property
    def bound(self) -> int | None:
        return int(self.heap.vertices.bound[self.route[-2:]].max()) or None

    @cached_property
    def reference(self) -> Reference:
        return Reference(self.path, self._owner_type())

    def _owner_type(self) -> str:
        is_named = False
        for edge in reversed(self.edges):
            vertex = self.tree.target.item(edge)
            name, is_dict = self.heap.type_of(vertex), self.holders.paths.is_silent[edge]
            if name == "_lru_cache_wrapper" or (is_named and not is_dict):
                return self.heap.name_of(vertex) or name
            is_named |= self.tree.link[edge] == Link.ATTRIBUTE
        return ""

    @cached_property
    def kept(self) -> kept_at.Kept | None:
        if self.holder.cause == Cause.FIGURES and self.reference.passes("figs"):
            return kept_at.find_call(self.heap, FIGURE_MAKERS)
        # Containers inside it are folded, so the statement may have more subscripts than the path.
        path = self.path
        for _ in range(3 if self.piles else 1):
            reference = Reference(path, self.reference.owner_type)
            if found := kept_at.find_store(self.heap, reference, self.piles, False, (), set()):
                return found
            path = path.then(Hop(Link.ITEM))
        return None

    def finding(self, reason: Reason, size: int | None = None) -> FindingRecord:
        """`size` is for memory that the holder causes, and does not hold."""
        sizes, vertex = self.holders.sizes, self.holder.vertex
        elsewhere = 0 if size else sizes.held_elsewhere.item(vertex)
        freed, sharer = size or self.holder.amount.bytes - elsewhere, sizes.sharer.item(vertex)
        return FindingRecord(
            *([str(self.path)], freed, {HOST: freed}, 0, False, elsewhere),
            [str(self.holders.all[sharer].items_path)] if sharer >= 0 else [],
            fingerprint(self.path.then(Hop(Link.INNER, HOST))),
            self.bound,
            reason,
            _explanation=self._explanation(reason),
        )

    def _explanation(self, reason: Reason) -> Explanation:
        holder, heap, kept = self.holder, self.heap, self.kept
        nothing = np.zeros(0, np.int64)
        holding = Holding([], np.array([holder.edge]), self.path, nothing, nothing)
        chain = Chain(self.holders.paths, holding, holder.vertex, "", 0)
        hops, item = chain.hops, heap.strings[self.holders.sizes.item_type[holder.vertex]]
        if self.piles:
            count = f"{holder.amount.items:,} in all"
            hops.append(ChainHop(ANY_ITEM, f"{item}, {count}" if item else count))
        kind = Cause.COPY_ON_WRITE if reason == Reason.COPIED_BY_WORKERS else holder.cause
        advice = advise(
            Case(
                self.reference,
                reason,
                kind.value,
                store=kept and kept.store,
                types={*map(heap.type_of, self.route), item},
                hops=set(self.path.hops),
                target_type=item if self.piles else holder.type,
                container_type=holder.type if self.piles else "",
                is_mapping=self.piles and bool(heap.vertices.flags[holder.vertex] & Flag.MAPPING),
                piles=self.piles,
                link=linked_by(holder),
                bound=self.bound,
                capacity=units.size(holder.amount.bytes + holder.amount.untouched),
                in_ipython=heap.moment.in_ipython,
            )
        )
        line = kept and place(heap.sources, Frame(kept.file, kept.store.line, "", 0))
        change_at = len(hops) - 1 if self.piles else chain.change_at
        return Explanation(
            kind.value, hops, change_at, [], None, line, advice.cause, advice.fix, None, ""
        )


def linked_by(holder: HostHolder) -> str:
    """The attribute by which it leads to one like itself, and so on."""
    names, below = [], holder
    while below.children:
        below = max(below.children, key=lambda each: each.amount.bytes)
        names += [below.path.hops[-1]] * (below.type == holder.type and bool(below.path.hops))
    is_linked = len(names) > 4 and len(set(names)) == 1 and names[0].link == Link.ATTRIBUTE
    return names[0].label if is_linked else ""


def native_finding(size: int, reason: Reason, caches: list[Cache]) -> FindingRecord:
    advice = advise(Case(Reference(NATIVE_PATH, ""), reason, Cause.NATIVE.value, caches=caches))
    hops = [ChainHop(str(NATIVE_PATH), "")]
    return FindingRecord(
        *([str(NATIVE_PATH)], size, {HOST: size}, 0, False, 0, []),
        fingerprint(NATIVE_PATH.then(Hop(Link.INNER, HOST))),
        reason_code=reason,
        _explanation=Explanation(
            Cause.NATIVE.value, hops, 0, [], None, None, advice.cause, advice.fix, None, ""
        ),
    )
