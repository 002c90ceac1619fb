"""Saved memory that a step could do without, where the change takes a person's judgement."""

from collections import defaultdict
from collections.abc import Iterable

from graphtrace.model import units
from graphtrace.model.peak import Change, Saving, Tensors
from graphtrace.peak.blocks import NEVER, Block
from graphtrace.peak.levels import Changes, Levels, gone_from
from graphtrace.peak.tables import BlockTables

SMALLEST_WASTE = 0.02  # of the peak
FEWEST_REPEATS = 4
RANDOM_OPS = ("dropout", "rand", "bernoulli", "normal", "uniform")


class Waste:
    def __init__(self, tables: BlockTables, blocks: list[Block], peak: int) -> None:
        self._tables, self._blocks, self._peak = tables, blocks, peak
        self._saves = {b: save for b in blocks if not b.role and (save := tables.save_of(b))}
        self._new = [b for b in self._saves if b.born > tables.window.start]

    def find(self) -> list[Saving]:
        found = [*self._rebuilt(), *self._slices(), *self._unused_graph()]
        return [each for each in found if each.bytes >= max(SMALLEST_WASTE * self._peak, 1)]

    def _rebuilt(self) -> Iterable[Saving]:
        # With the previous step's, which may still be there at the peak.
        plain = (block for block in self._saves if not block.node and block.born >= 0)
        for row, blocks in self._tables.grouped(plain):
            is_random = any(word in (row.op or "") + row.code for word in RANDOM_OPS)
            if row.count < FEWEST_REPEATS or is_random or row.library:
                continue
            each, share = row.bytes // row.count, row.bytes_at_peak / self._peak
            portion = (
                f"most of the peak ({share:.0%})" if share > 0.5 else f"{share:.0%} of the peak"
            )
            message = (
                f"It is rebuilt and saved {row.count} times a step, {units.size(each)} each time: "
                f"{portion}. It needs no gradient, so if it is the same on each pass, build it "
                "once, before the loop."
            )
            changes: Changes = [
                (-1, each),
                *(c for block in blocks for c in gone_from(block, block.born)),
            ]
            yield self._saving(Change.REBUILT, row, row.bytes - each, changes, message)

    def _slices(self) -> Iterable[Saving]:
        slices = (b for b in self._new if 2 * self._saves[b].used < b.size)
        for row, blocks in self._by_line(slices):
            whole = units.size(row.bytes)
            message = (
                f"It is kept whole ({whole}), though only a slice is saved. clone() the slice."
            )
            changes = [
                change
                for block in blocks
                for save in [self._saves[block]]
                for change in gone_from(block, save.at + 1, save.used)
            ]
            yield self._saving(Change.SLICE, row, row.bytes, changes, message)

    def _unused_graph(self) -> Iterable[Saving]:
        unused = [block for block in self._new if self._saves[block].released == NEVER]
        size = sum(block.size for block in unused)
        message = (
            f"It is the largest part of a graph that saves {units.size(size)} and is never "
            "backpropagated in this step. If no backward() follows, use torch.no_grad()."
        )
        changes = [c for block in unused for c in gone_from(block, self._saves[block].at + 2)]
        for row, _ in self._by_line(unused)[:1]:
            yield self._saving(Change.UNUSED_GRAPH, row, size, changes, message)

    def _by_line(self, blocks: Iterable[Block]) -> list[tuple[Tensors, list[Block]]]:
        lines: dict[tuple[str, int], list[tuple[Tensors, list[Block]]]] = defaultdict(list)
        for row, members in self._tables.grouped(blocks):
            lines[row.file, row.line].append((row, members))
        for (first, members), *others in lines.values():
            for row, more in others:
                first.count, first.bytes = first.count + row.count, first.bytes + row.bytes
                members += more
        return sorted((each[0] for each in lines.values()), key=lambda each: -each[0].bytes)

    def _saving(self, kind: Change, row: Tensors, size: int, changes: Changes, text: str) -> Saving:
        peak = Levels(self._blocks, self._tables.window).peak(changes)
        return Saving(row.file, row.line, row.code, kind, size, peak, text, row.count)
