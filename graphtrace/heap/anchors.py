"""Chooses the reference that a finding names on each path: where a person would change it."""

import numpy as np

from graphtrace.heap.ledger import Growth
from graphtrace.heap.patterns import RESTART, Pattern, Patterns
from graphtrace.heap.tree import Entry
from graphtrace.model.authors import Author
from graphtrace.model.paths import GRAD, Link
from graphtrace.snapshots.schema import Array, Flag, Kind

MOST_BESIDES_PARAMETERS = 0.05


class Anchors:
    def __init__(self, patterns: Patterns, growth: Growth | None) -> None:
        self.patterns, self.growth = patterns, growth
        self.parameter_bytes = self._parameter_bytes()

    def interior(self) -> Array:
        """A mask of the vertices above the anchors. They only lead to memory, and own none."""
        is_interior = np.zeros(len(self.patterns.all) + 1, bool)  # the last stands for "no pattern"
        pending = [self.patterns.all[0]]
        for pattern in pending:
            is_interior[pattern.id] = True
            pending += [child for child in pattern.children if not self._is_anchor(child)]
        return np.asarray(is_interior[self.patterns.of_vertex])

    def is_parameters(self, pattern: Pattern) -> bool:
        weights = self.parameter_bytes.get(pattern.id, 0)
        return weights > 0 and pattern.weight - weights <= MOST_BESIDES_PARAMETERS * pattern.weight

    def _is_anchor(self, pattern: Pattern) -> bool:
        entry, kind = self.patterns.tree.entry_of(pattern.edge), self.patterns.kind_of(pattern)
        if pattern.has_own_weight or Link.GRAD_FN <= pattern.link <= Link.PART:
            return True
        if entry == Entry.ROOT:
            return kind == Kind.BACKWARD_QUEUE
        if entry is not None and (entry != Entry.NATIVE or kind == Kind.TENSOR):
            return True
        if pattern.link == RESTART:
            return False
        if pattern.is_linked:
            return True
        if self.growth and pattern.weight and self.growth.grows(pattern.path):
            if self.growth.multiplies(pattern.path):
                return True
            named = [child for child in pattern.children if child.link < Link.GRAD_FN]
            if any(self.growth.grows(child.path) for child in named):
                return False
        if kind == Kind.TENSOR:
            return not any(_matters(child, pattern) for child in pattern.children)
        if pattern.is_module and self.is_parameters(pattern) and not pattern.nodes:
            return True
        return _is_collection(pattern) or self._is_library_closure(pattern)

    def _is_library_closure(self, pattern: Pattern) -> bool:
        """Such as what torch.func.vjp returns. The user can drop it, but not its variables."""
        author, target = self.patterns.heap.vertices.author, self.patterns.tree.target
        return bool(pattern.children) and all(
            child.link == RESTART
            and self.patterns.kind_of(child) == Kind.CELL
            and author[target[child.edge]] != Author.USER
            and not (self.growth and self.growth.grows(child.path))
            for child in pattern.children
        )

    def _parameter_bytes(self) -> dict[int, int]:
        flags, target = self.patterns.heap.vertices.flags, self.patterns.tree.target
        found: dict[int, int] = {}
        for pattern in reversed(self.patterns.all):
            if pattern.parent and pattern.bytes:
                if flags[target[pattern.edge]] & Flag.PARAMETER and not pattern.nodes:
                    found[pattern.id] = pattern.bytes
                if pattern.id in found:
                    found[pattern.parent.id] = found.get(pattern.parent.id, 0) + found[pattern.id]
        return found


def _matters(attribute: Pattern, tensor: Pattern) -> bool:
    """Whether a tensor's attribute is a story of its own: a .grad with a graph, or heavy hooks."""
    if attribute.link != Link.ATTRIBUTE:
        return False
    if attribute.path.hops[-1:] == (GRAD,):
        return attribute.nodes > 0
    return 2 * attribute.weight > tensor.weight


def _is_collection(pattern: Pattern) -> bool:
    """Many items of like weight, unless the real pile is inside them."""
    if pattern.fan_out < 2 or (pattern.is_module and pattern.parent and pattern.parent.is_module):
        return False
    inner = pattern
    while inner.children:
        inner = max(inner.children, key=lambda child: child.weight)
        if 2 * inner.weight <= pattern.weight or inner.link >= Link.GRAD_FN:
            break
        if inner.count == 1 or inner.fan_out > 8 * pattern.fan_out:
            return False
    return True
