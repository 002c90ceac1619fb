"""The allocations of one short run on one device. Times are positions among its events."""

from dataclasses import dataclass, replace
from enum import StrEnum
from functools import cached_property

import numpy as np

from graphtrace.peak.allocator import Allocator, Chunk, Exhausted
from graphtrace.peak.blocks import NEVER
from graphtrace.snapshots.schema import Array


class End(StrEnum):
    FINISHED = "finished"
    STEPS = "steps"  # it had taken as many as were asked for
    REPEATING = "repeating"
    TOO_LONG = "too long"
    OUT_OF_MEMORY = "out of memory"


@dataclass(frozen=True)
class Conditions:
    end: End
    device: str
    room: int  # the most that torch could have had there
    outside: int = 0  # of a card's memory: CUDA's context, and other processes
    is_expandable: bool = False
    has_other_settings: bool = False  # of the allocator, which the model does not have


@dataclass(frozen=True)
class Trace:
    """Its blocks are in the order of their births."""

    size: Array
    born: Array
    died: Array
    site: Array  # the same number in every process
    steps: Array  # when each ended

    @cached_property
    def order(self) -> Array:
        """Each event: a block's index, plus the count of blocks for its death."""
        times = np.concatenate([self.born, self.died])
        return np.argsort(times, kind="stable")[: np.count_nonzero(times < NEVER)]

    @cached_property
    def live(self) -> Array:
        """Bytes just after each birth."""
        levels = np.cumsum(np.concatenate([self.size, -self.size])[self.order])
        return np.asarray(levels[self.order < len(self.size)])

    @property
    def peak(self) -> int:
        return int(self.live.max(initial=0))

    @cached_property
    def step(self) -> Array:
        return np.searchsorted(self.steps, self.born)

    def step_peaks(self) -> list[int]:
        return [int(self.live[self.step == at].max(initial=0)) for at in range(len(self.steps))]

    def first(self, count: int) -> "Trace":
        end = self.born[count] if count < len(self.born) else NEVER
        died = np.where(self.died < end, self.died, NEVER)[:count]
        steps = self.steps[self.steps < end]
        return Trace(self.size[:count], self.born[:count], died, self.site[:count], steps)

    def continued(self, more_steps: int) -> "Trace":
        """With its last step repeated, if that was like the one before: fragments add up."""
        count = len(self.steps)
        last, before = (np.flatnonzero(self.step == count - back) for back in (1, 2))
        if count < 3 or not np.array_equal(self.site[last], self.site[before]):
            return self
        period, end = self.steps[-1] - self.steps[-2], self.steps[-1]
        if period != self.steps[-2] - self.steps[-3] or (self.died[before] > end).any():
            return self
        kept = self.first(int(np.count_nonzero(self.born < end)))
        died = kept.died.copy()
        died[last] = self.died[before] + period
        shifts = np.repeat(np.arange(1, more_steps + 1) * period, len(last))
        again = np.tile(last, more_steps)
        return replace(
            kept,
            size=np.append(kept.size, kept.size[again]),
            born=np.append(kept.born, kept.born[again] + shifts),
            died=np.append(died, died[again] + shifts),
            site=np.append(kept.site, kept.site[again]),
        )

    def reserved(self, allocator: Allocator) -> int | None:
        """The most that it reserves, or None if it runs out."""
        sizes, count = self.size.tolist(), len(self.size)
        chunks: dict[int, Chunk] = {}
        try:
            for event in self.order.tolist():
                if event < count:
                    chunks[event] = allocator.allocate(sizes[event])
                else:
                    allocator.free(chunks.pop(event - count))
        except Exhausted:
            return None
        return allocator.most_reserved


@dataclass(frozen=True)
class Run:
    trace: Trace
    conditions: Conditions
