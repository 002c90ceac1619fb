"""A holding is a set of references, with exactly what is freed when they go."""

import dataclasses
from dataclasses import dataclass, field

import numpy as np

from graphtrace.heap import freeing
from graphtrace.heap.ownership import Ownership, Share
from graphtrace.heap.paths import Paths
from graphtrace.heap.patterns import RESTART, Pattern
from graphtrace.heap.tree import Entry
from graphtrace.model.authors import Author
from graphtrace.model.paths import Link, Path
from graphtrace.snapshots.schema import Array, Kind

MOST_BREAKERS = 2000


@dataclass
class Holding:
    paths: list[str]
    edges: Array  # of the first path
    identity: Path  # the first path's pattern
    freed: Array
    vertices: Array  # all that it answers for, including what others also hold
    patterns: list[Pattern] = field(default_factory=list)
    shared_with: list[str] = field(default_factory=list)
    exact: bool = True
    subject: int | None = None  # the vertex that why() was asked about

    @property
    def shapes(self) -> list[Path]:
        return [pattern.path for pattern in self.patterns]


class Holdings:
    def __init__(self, ownership: Ownership) -> None:
        self.ownership, self.tree, self.heap = ownership, ownership.tree, ownership.heap
        self.paths = ownership.patterns.paths
        self._paths: dict[int, str] = {}
        self.all = [self._holding(share) for share in ownership.shares()]

    def path_of(self, anchor: int) -> str:
        if anchor not in self._paths:
            self._paths[anchor] = str(self.paths.path(self.ownership.edges_of(anchor)))
        return self._paths[anchor]

    def pinning(self, group: int) -> list[str]:
        return list(dict.fromkeys(map(self.path_of, self.ownership.owners_of(group))))

    def _holding(self, share: Share) -> Holding:
        ownership = self.ownership
        patterns = [ownership.anchors[anchor] for anchor in share.anchors]
        vertices = ownership.below(share.own)
        holding = Holding(
            list(dict.fromkeys(map(self.path_of, share.anchors))),
            ownership.edges_of(share.anchors[0]),
            patterns[0].path,
            ownership.in_groups(share.groups),
            vertices,
            patterns,
        )
        if len(holding.freed) < len(vertices):
            groups = set(ownership.group_of[vertices[self.heap.weight[vertices] > 0]].tolist())
            others = {o for group in groups - {*share.groups} for o in ownership.owners_of(group)}
            others = others.difference(share.anchors)
            holding.shared_with = sorted({self.path_of(other) for other in sorted(others)[:32]})
            holding.exact = not any(map(ownership.is_native, others))
        holding.exact &= self.heap.moment.settled

        if self.tree.entry_of(patterns[0].edge) in (Entry.STUCK_CYCLE, Entry.GARBAGE):
            return holding
        stuck = ownership.stuck_edges
        stuck = stuck[np.isin(ownership.group_of[self.tree.target[stuck]], share.groups)]
        if len(stuck):
            add_breakers(self.paths, holding, stuck)
            self._lead_with_breaker(holding, len(share.anchors))
        if len(stuck) or any(map(self._names_more, share.anchors)):
            holding.freed = freed_by(self.paths, holding.paths)
        return holding

    def _lead_with_breaker(self, holding: Holding, first_breaker: int) -> None:
        """If breaking the cycle alone frees most of the memory, that is the change to make."""
        for path in holding.paths[first_breaker:][:1]:
            edges = self.paths.resolve(path)
            weight = self.heap.weight
            if 2 * weight[self.tree.freed(edges)].sum() > weight[holding.vertices].sum():
                holding.paths, holding.edges = list(dict.fromkeys([path, *holding.paths])), edges

    def _names_more(self, anchor: int) -> bool:
        """A wildcard or a function's name can also match references that have a better name."""
        pattern = self.ownership.anchors[anchor]
        top = pattern
        while top.parent and top.link < Link.ENTRY:
            top = top.parent
        is_variable = self.ownership.patterns.kind_of(top) in (Kind.FRAME, Kind.CELL)
        is_open = any(hop.link == Link.ITEM for hop in pattern.path.hops[:-1])
        is_open |= any("*" in hop.label for hop in pattern.path.hops)
        if not is_open and not is_variable and pattern.link != RESTART:
            return False
        return len(self.paths.resolve(self.path_of(anchor))) != len(self.ownership.edges_of(anchor))


def joined(paths: Paths, holdings: list[Holding]) -> Holding:
    """As one, led by the first."""
    if len(holdings) == 1:
        return holdings[0]
    texts = list(dict.fromkeys(text for each in holdings for text in each.paths))
    return dataclasses.replace(
        holdings[0],
        paths=texts,
        freed=freed_by(paths, texts),
        vertices=np.concatenate([each.vertices for each in holdings]),
        patterns=[pattern for each in holdings for pattern in each.patterns],
        shared_with=sorted({text for each in holdings for text in each.shared_with} - {*texts}),
        exact=all(each.exact for each in holdings),
    )


def freed_by(paths: Paths, texts: list[str]) -> Array:
    return paths.tree.freed(np.concatenate([np.zeros(0, np.int64), *map(paths.resolve, texts)]))


def add_breakers(paths: Paths, holding: Holding, stuck: Array) -> None:
    """Adds the references that break the `stuck` cycles, choosing those that Python can assign."""
    tree, heap = paths.tree, paths.heap
    while len(stuck):
        link, is_cell = tree.link[stuck], paths.is_cell[tree.source[stuck]]
        preferences = (
            (link == Link.ATTRIBUTE) & (tree.label[stuck] == heap.string_id("grad")),
            is_cell & (heap.vertices.author[tree.source[stuck]] == Author.USER),
            link == Link.ATTRIBUTE,
            is_cell | (link <= Link.DICT_KEY),
            (link == Link.SAVED) | (link == Link.INNER),
            link >= 0,
        )
        chosen = next(choice for choice in preferences if choice.any())
        edges = stuck[chosen][:MOST_BREAKERS]
        alike: dict[Path, list[int]] = {}
        for at in range(len(edges)):
            root, hops = paths.path(edges[at : at + 1])
            shape = Path(root, tuple(h.general if h.link == Link.INDEX else h for h in hops))
            alike.setdefault(shape, []).append(edges.item(at))
        for shape, same in alike.items():
            text = str(paths.path(np.array(same)) if len(same) == 1 else shape)
            # A function's name or a wildcard may also match another holding's references.
            is_ours = np.isin(tree.source[paths.resolve(text)], holding.vertices).all()
            holding.paths += [text] if is_ours else [str(paths.numbered(edge)) for edge in same]
        stuck = freeing.cycles(heap, stuck[~chosen])[2]
    holding.paths = list(dict.fromkeys(holding.paths))
