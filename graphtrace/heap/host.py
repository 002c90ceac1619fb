"""The holders of a capture's host memory: their paths and their sizes."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from graphtrace.heap.paths import Paths
from graphtrace.heap.tree import Tree
from graphtrace.model.host import Cause, Figures
from graphtrace.model.paths import Hop, Link, Path
from graphtrace.snapshots.heap import Heap
from graphtrace.snapshots.schema import Kind

COLUMNS = {
    Cause.OBJECTS: "objects",
    Cause.ARRAYS: "arrays",
    Cause.FIGURES: "figures",
    Cause.MAPPED_FILES: "mapped",
    Cause.SHARED: "shared",
}
SMALLEST_NAMED, MOST_NAMED = 8 << 20, 4


class HostAmount(NamedTuple):
    bytes: int = 0
    untouched: int = 0
    items: int = 0  # -1 unless it is a collection
    objects: int = 0
    address: int = 0


@dataclass(eq=False)
class HostHolder:
    vertex: int
    edge: int
    path: Path
    type: str
    amount: HostAmount
    by_cause: dict[Cause, int]
    is_root: bool  # a module's globals, a frame or a cell, which nobody would drop
    children: list["HostHolder"] = field(default_factory=list)
    parent: "HostHolder | None" = None

    @property
    def nameable(self) -> "HostHolder":
        """Itself, or the object that it is an inner part of, such as a DataFrame."""
        owner, is_inner = self, False
        while owner.parent and not owner.parent.is_root and not _is_public(owner.path.hops[-1]):
            is_inner |= owner.path.hops[-1].link == Link.INNER
            owner = owner.parent
        return owner if is_inner and _is_public(owner.path.hops[-1]) else self

    @property
    def cause(self) -> Cause:
        return max(self.by_cause, key=self.by_cause.__getitem__)

    @property
    def is_collection(self) -> bool:
        return self.amount.items >= 0

    @property
    def items_path(self) -> Path:
        return self.path.then(Hop(Link.ITEM)) if self.is_collection else self.path


@dataclass
class HostLedger:
    """Small enough to keep, like a Ledger."""

    time: float
    step: int
    figures: Figures
    by_path: dict[Path, HostAmount]
    by_object: dict[tuple[int, str], HostAmount]

    def amount(self, holder: HostHolder) -> HostAmount:
        """The same object may be reached by another path, and a path may have a new object."""
        by_object = self.by_object.get((holder.amount.address, holder.type), HostAmount())
        return self.by_path.get(holder.path, by_object)


class HostHolders:
    def __init__(self, whole: Heap) -> None:
        assert whole.host and whole.moment.host
        self.sizes, self.figures = whole.host.sizes, whole.moment.host
        tables: dict[str, Any] = {
            n: _empty(getattr(whole, n)) for n in ("tensors", "nodes", "buffers")
        }
        self.heap = dataclasses.replace(
            whole, vertices=whole.host.vertices, edges=whole.host.edges, host=None, **tables
        )
        self.paths = Paths(Tree(self.heap))
        self.all = [self._holder(vertex) for vertex in range(len(self.heap))]
        self.roots: list[HostHolder] = []
        for holder, parent in zip(self.all, self.paths.tree.parent.tolist(), strict=False):
            holder.parent = self.all[parent] if parent < len(self.all) else None
            (holder.parent.children if holder.parent else self.roots).append(holder)

    def _holder(self, vertex: int) -> HostHolder:
        sizes, vertices = self.sizes, self.heap.vertices
        edge = self.paths.tree.parent_edge.item(vertex)
        by_cause = {cause: getattr(sizes, name).item(vertex) for cause, name in COLUMNS.items()}
        others = (sizes.untouched, sizes.items, sizes.count, vertices.address)
        return HostHolder(
            vertex,
            edge,
            self.paths.path(np.array([edge])),
            self.heap.type_of(vertex),
            HostAmount(sum(by_cause.values()), *(each.item(vertex) for each in others)),
            by_cause,
            vertices.kind[vertex] in (Kind.NAMESPACE, Kind.FRAME, Kind.CELL),
        )

    @cached_property
    def ledger(self) -> HostLedger:
        moment = self.heap.moment
        # Of an instance and its dict, which have one path, the instance comes first.
        by_path = {each.path: each.amount for each in reversed(self.all)}
        by_object = {(each.amount.address, each.type): each.amount for each in self.all}
        return HostLedger(moment.time, moment.step or 0, self.figures, by_path, by_object)

    def largest(self, cause: Cause, under: list[HostHolder] | None = None) -> list[HostHolder]:
        """The deepest holders that have much of it, largest first."""

        def deepest(holder: HostHolder) -> Iterator[HostHolder]:
            large = [each for each in holder.children if each.by_cause[cause] >= SMALLEST_NAMED]
            if holder.is_root or 2 * sum(e.by_cause[cause] for e in large) > holder.by_cause[cause]:
                yield from (found for each in large for found in deepest(each))
            elif holder.by_cause[cause] >= SMALLEST_NAMED:
                yield holder.nameable

        found = dict.fromkeys(each for root in under or self.roots for each in deepest(root))
        return sorted(found, key=lambda each: -each.by_cause[cause])

    @cached_property
    def paths_by_cause(self) -> dict[Cause, list[str]]:
        return {
            cause: [str(each.path) for each in self.largest(cause)[:MOST_NAMED]]
            for cause in COLUMNS
        }


def _is_public(hop: Hop) -> bool:
    return hop.link == Link.ATTRIBUTE and not hop.label.startswith("_")


def _empty(table: Any) -> Any:
    return type(table)(**{name: column[:0] for name, column in vars(table).items()})
