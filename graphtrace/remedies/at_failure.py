"""Remedies for a step that ran out of memory, from one capture.

The step never finished, so each figure is what it would need at the line that failed.
"""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from graphtrace.advice import remedies
from graphtrace.explain.diagnosis import Diagnosis
from graphtrace.model.peak import Category, Remedy
from graphtrace.model.places import Frame
from graphtrace.model.report import OutOfMemory
from graphtrace.remedies.checkpoint import is_checkpointed, numbered
from graphtrace.remedies.large_tensors import HEADS, LOSSES


def find(diagnosis: Diagnosis, facts: OutOfMemory, stack: tuple[Frame, ...]) -> list[Remedy]:
    needed = facts.live + facts.requested
    return remedies.ranked(_Capture(diagnosis, facts, stack).remedies(needed), needed, stack)


class _Capture:
    def __init__(self, diagnosis: Diagnosis, facts: OutOfMemory, stack: tuple[Frame, ...]) -> None:
        self.heap = heap = diagnosis.heap
        self.facts, self.stack, buffers = facts, stack, heap.buffers
        self.parts = {each.category: each.bytes for each in facts.parts}
        is_new = (
            (buffers.step >= (heap.moment.step or 0)) & (buffers.node > 0) & (buffers.site >= 0)
        )
        rows = np.flatnonzero(is_new & (buffers.device == heap.string_id(facts.device)))
        self.rows: list[int] = rows[heap.site_rows.phase[buffers.site[rows]] == 0].tolist()

    def size(self, row: int) -> int:
        return int(self.heap.buffers.size[row])

    def site(self, row: int) -> int:
        return int(self.heap.buffers.site[row])

    def remedies(self, needed: int) -> Iterator[Remedy]:
        yield from self._checkpoint(needed)
        yield from self._precision(needed)
        yield from self._large_tensors(needed)
        if self.parts[Category.OPTIMIZER_STATE] >= 1.5 * self.parts[Category.PARAMETERS]:
            yield remedies.leaner_optimizer(needed - self.parts[Category.OPTIMIZER_STATE])

    def _checkpoint(self, needed: int) -> Iterator[Remedy]:
        sites, by_block, smallest = self.heap.sites, Counter[tuple[str, int]](), Counter[int]()
        stacks = {self.stack, *(sites.stack(self.site(row)) for row in self.rows)}
        if is_checkpointed(frame.file for stack in stacks for frame in stack):
            return
        for row in self.rows:
            for block in list(numbered(sites.module(self.site(row)) or ""))[:1]:
                by_block[block] += self.size(row)
                smallest[self.size(row)] += self.size(row) >= 1 << 16
        totals = Counter[str]()
        for (stack, _), size in by_block.items():
            totals[stack] += size
        for stack, total in totals.most_common(1):
            sizes = [size for (name, _), size in by_block.items() if name == stack]
            # Each block keeps its input, which is the size that it makes most often.
            each = smallest.most_common(1)[0][0]
            if len(sizes) > 1 and 2 * each <= max(sizes):
                peak = needed - total + max(sizes) + each * len(sizes)
                yield remedies.checkpoint(peak, stack, 1, 0, 0)

    def _precision(self, needed: int) -> Iterator[Remedy]:
        heap, types = self.heap, Counter[str]()
        for row in self.rows:
            if (tensor := heap.tensor_of.item(row)) >= 0:
                types[heap.strings[heap.tensors.dtype[tensor]]] += self.size(row)
        if types["float32"] and not types["bfloat16"] + types["float16"]:
            wide = sum(
                self.size(r) for r in self.rows if self._op(r) in ("add", "softmax", "log_softmax")
            )
            halved = max(types["float32"] - wide, 0) + self.facts.requested
            peak = needed - halved // 2 + self.parts[Category.PARAMETERS] // 2
            yield remedies.precision(peak, self.facts.device)

    def _op(self, row: int) -> str:
        return (self.heap.sites.op(self.site(row)) or "").removeprefix("aten::")

    def _large_tensors(self, needed: int) -> Iterator[Remedy]:
        request = self.facts.requested
        softmaxes = [
            row
            for row in self.rows
            if self._op(row) == "softmax" and len(self.heap.shape_in(row) or ()) >= 3
        ]
        if softmaxes:
            size = max(map(self.size, softmaxes))
            scores = sum(self.size(row) for row in self.rows if self.size(row) in (size, size // 4))
            place = self.heap.sites.origin(self.site(softmaxes[0]))
            yield remedies.fused_attention(needed - scores - request * (request == size), place)
        is_in_loss = any(each.function == "cross_entropy" for each in self.stack)
        outputs = [self.size(row) for row in self.rows if self._op(row) in LOSSES]
        if size := max([*outputs, request * is_in_loss]):
            rows = [r for r in self.rows if self.size(r) >= 0.75 * size]
            if any(self._op(row) in HEADS | LOSSES for row in rows):
                logits = sum(map(self.size, rows)) + request * (request >= 0.75 * size)
                yield remedies.chunked_loss(needed - logits + 3 * size // remedies.CHUNKS)
