"""Decides from cheap counters when the heap is worth a capture."""

import time
from collections import deque

SMALLEST_RISE, LARGEST_RISE = 2 << 10, 8 << 20
SMALLEST_HEAP_RISE, LARGEST_HEAP_RISE = 256 << 10, 256 << 20
MEMORY_TICKS = 64


class Budget:
    """Captures may take this share of the job's time, after a few on credit."""

    def __init__(self, share: float, credit: int) -> None:
        self._share, self._credit = share, credit
        self._earned, self._cost = float(credit), 1.0  # in captures, and seconds for one
        self._counted_at = time.monotonic()

    def allows(self, urgent: bool = True) -> bool:
        """Weak signs leave half of the credit for strong ones."""
        now = time.monotonic()
        self._earned = min(
            self._credit, self._earned + (now - self._counted_at) * self._share / self._cost
        )
        self._counted_at = now
        return self._earned >= (1 if urgent else self._credit / 2)

    def spend(self, seconds: float) -> None:
        self._earned -= 1
        self._cost = max(seconds, 1e-6)


class Level:
    """A counter that has risen when it is well above its mark, and is still rising."""

    def __init__(self, smallest: int, largest: int) -> None:
        self._smallest, self._largest, self._needed = smallest, largest, smallest
        self._recent = deque[int](maxlen=MEMORY_TICKS)
        self.mark: int | None = None

    def has_risen(self, value: int, tick: int) -> bool:
        is_rising = bool(self._recent) and value > self._recent[-1]
        self._recent.append(value)
        if self.mark is None:
            self.mark = value
        elif (
            not tick % MEMORY_TICKS
        ):  # a high-water mark from an earlier phase must not hide a leak
            self.mark = min(self.mark, max(self._recent))
        return is_rising and value - self.mark >= self._needed

    def captured(self, fruitful: bool) -> None:
        self.mark = max(self._recent, default=None)
        self._needed = self._smallest if fruitful else min(8 * self._needed, self._largest)


class Trigger:
    """Ticks are steps, or slices of time. While growth lasts, the gap between captures doubles."""

    def __init__(self, budget: Budget) -> None:
        self.budget = budget
        self._tensors = Level(SMALLEST_RISE, LARGEST_RISE)
        self._heap = Level(SMALLEST_HEAP_RISE, LARGEST_HEAP_RISE)  # nodes and NumPy arrays
        self._tick = self._due = self._last_rise = 0
        self._gap, self._last_floor = 2, 0
        self._rise_per_tick = 0.0

    def is_due(self, floor: int, heap: int | None) -> bool:
        """`floor` is the least that was live during the tick; `heap` is other malloc'd memory."""
        self._tick += 1
        if self._tick < 2:  # the first makes optimizer state and workspaces
            return False
        tensors = self._tensors.has_risen(floor, self._tick)
        if not tensors and (heap is None or not self._heap.has_risen(heap, self._tick)):
            return False
        rise, quiet = floor - self._last_floor, self._tick - self._last_rise
        is_faster = quiet == 1 and rise > 2 * self._rise_per_tick + (256 << 10) > 256 << 10
        if tensors and (quiet > MEMORY_TICKS or is_faster) and self._gap > MEMORY_TICKS:
            self._gap, self._due = 2, 0  # a new leak, not more of the old one
        self._rise_per_tick += (max(rise, 0) / quiet - self._rise_per_tick) / 8
        self._last_rise, self._last_floor = self._tick, floor
        return self._tick >= self._due and self.budget.allows(urgent=tensors)

    def forget_heap(self) -> None:
        self._heap.mark = None

    def captured(self, fruitful: bool) -> None:
        self._tensors.captured(fruitful)
        self._heap.captured(fruitful)
        self.forget_heap()  # the capture itself has disturbed it
        self._due = self._tick + self._gap
        if fruitful:
            self._gap *= 2
        else:
            self._gap = 2
