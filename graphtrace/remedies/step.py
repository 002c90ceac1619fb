"""One training step on one device: its blocks, its forward ops, and when backward ran them."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property

from graphtrace.peak.blocks import NEVER, Block, Input, Op, Window
from graphtrace.peak.levels import Levels
from graphtrace.snapshots.schema import PHASES
from graphtrace.snapshots.sites import Sites

NUMBER_BYTES = 8


class Step:
    def __init__(self, window: Window, device: str, sites: Sites) -> None:
        self.window, self.device, self.sites = window, device, sites
        self.blocks = [each for each in window.blocks if each.device == device]
        self.levels = Levels(self.blocks, window)
        self.peak = self.levels.peak([])
        self.ops = [
            # A Python number becomes a tensor just before its op, so it seems to be the last op's.
            replace(op, made=[b for b in op.made if b.device == device and b.size > NUMBER_BYTES])
            for op in window.ops
            if all(self.phase(block) == "forward" for block in op.made)
        ]

    def phase(self, block: Block) -> str:
        return PHASES[self.sites.rows.phase[block.site]] if block.site >= 0 else ""

    def name(self, op: Op) -> str:
        return self.sites.strings[op.name].removeprefix("aten::")

    def dtype(self, tensor: Input) -> str:
        return self.sites.strings[tensor.dtype]

    def shape(self, tensor: Input) -> list[int]:
        return [int(n) for n in self.sites.strings[tensor.shape].split(",") if n.strip().isdigit()]

    @cached_property
    def in_backward(self) -> list[Block]:
        """In the order of their births."""
        made = (
            b for b in self.blocks if b.born > self.window.start and self.phase(b) == "backward"
        )
        return sorted(made, key=_born)

    @cached_property
    def from_last_step(self) -> dict[int, list[Block]]:
        """By site."""
        found = defaultdict(list)
        for block in self.blocks:
            if block.born < self.window.start:
                found[block.site].append(block)
        return found

    @cached_property
    def maker(self) -> dict[Block, Op]:
        return {block: op for op in self.ops for block in op.made}

    @cached_property
    def readers(self) -> dict[Block, list[Op]]:
        found = defaultdict(list)
        for op in self.ops:
            for tensor in op.inputs:
                found[tensor.block].append(op)
        return found

    @cached_property
    def savers(self) -> dict[Block, list[tuple[Op, int]]]:
        """With the node that saved it."""
        found = defaultdict(list)
        for op in self.ops:
            for block, node in op.saves:
                found[block].append((op, node))
        return found

    @cached_property
    def made_in_backward_of(self) -> dict[Op, list[Block]]:
        owner = {node: op for op in self.ops for node in op.nodes()}
        found = defaultdict(list)
        for block in self.in_backward:
            if op := owner.get(block.node):
                found[op].append(block)
        return found

    def ran(self, node: int) -> float:
        """When the node lets go of what it has saved."""
        return self.window.ran.get(node, NEVER) + 0.5

    def backward_span(self, ops: Iterable[Op]) -> tuple[float, float] | None:
        """From just before the first of their nodes runs, until the last has."""
        nodes = [node for op in ops for node in op.nodes() if node in self.window.ran]
        if not nodes:
            return None
        return min(self.window.began[node] for node in nodes), max(map(self.ran, nodes))

    def made_in_backward(self, ops: list[Op]) -> list[Block]:
        """By their nodes, or the views' between them. A node's sums come after it has run."""
        start, end = self.backward_span(ops) or (0, 0)
        own = [block for op in ops for block in self.made_in_backward_of.get(op, ())]
        blocks = self.in_backward
        between = blocks[
            bisect_left(blocks, start, key=_born) : bisect_right(blocks, end, key=_born)
        ]
        return list({*own, *between})

    def next_backward(self, position: int) -> int:
        """When backward next allocates, or else `position`."""
        at = bisect_right(self.in_backward, position, key=_born)
        return self.in_backward[at].born if at < len(self.in_backward) else position

    def ops_from(self, first: Op, last: Op) -> list[Op]:
        start = bisect_left(self.ops, first.at, key=_at)
        return self.ops[start : bisect_right(self.ops, last.at, key=_at)]

    def death_without(self, block: Block, ops: set[Op]) -> float:
        """If these ops no longer saved it."""
        others = (self.ran(node) for op, node in self.savers.get(block, ()) if op not in ops)
        return min(block.died, max([block.only_saved_at, *others]))


def _born(block: Block) -> int:
    return block.born


def _at(op: Op) -> int:
    return op.at
