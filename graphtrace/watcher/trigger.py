"""Decides from cheap counters when the heap is worth a capture."""

import sys
import time
from collections import deque
from collections.abc import Callable

SMALLEST_RISE, LARGEST_RISE = 2 << 10, 8 << 20
SMALLEST_HOST_RISE, LARGEST_HOST_RISE = 32 << 10, 256 << 20
MEMORY_TICKS = 64
HOST_SAMPLING_SHARE, FIRST_HOST_TICK = 0.0005, 8


class Budget:
    """Captures may take this share of the job's time, after a few on credit."""

    def __init__(self, share: float, credit: int) -> None:
        self._share, self._credit = share, credit
        self._earned, self._cost = float(credit), 1.0  # in captures, and seconds for one
        self._counted_at = time.monotonic()

    def allows(self, urgent: bool = True) -> bool:
        """Weak signs leave half of the credit for strong ones."""
        now = time.monotonic()
        income = (now - self._counted_at) * self._share / self._cost
        self._earned, self._counted_at = min(self._credit, self._earned + income), now
        return self._earned >= (1 if urgent else self._credit / 2)

    def spend(self, seconds: float) -> None:
        self._earned -= 1
        self._cost = max(seconds, 1e-6)


class Level:
    """A counter that has risen when it has climbed `stairs` times to well above its mark."""

    def __init__(self, smallest: int, largest: int, stairs: int) -> None:
        self._smallest, self._largest, self._needed = smallest, largest, smallest
        self._recent = deque[int](maxlen=MEMORY_TICKS)
        self._stairs, self._climbed, self._readings = stairs, 0, 0
        self.mark: int | None = None

    def has_risen(self, value: int) -> bool:
        is_rising = bool(self._recent) and value > self._recent[-1]
        self._recent.append(value)
        self._readings += 1
        if self.mark is None:
            self.mark, self._climbed = value, 0
        elif not self._readings % MEMORY_TICKS:
            # A high-water mark from an earlier phase must not hide a leak.
            self.mark = min(self.mark, max(self._recent))
        if not is_rising or value - self.mark < self._needed:
            return False
        self._climbed += 1
        if self._climbed < self._stairs:
            self.mark = value
        return self._climbed >= self._stairs

    def captured(self, fruitful: bool) -> None:
        self.mark = max(self._recent, default=None)
        self._needed = self._smallest if fruitful else min(8 * self._needed, self._largest)


class HostMemory:
    """What no allocator hook sees: nodes, NumPy arrays, and batches in shared memory."""

    def __init__(self, read: Callable[[], tuple[int, int]]) -> None:
        self._read = read
        self._levels = [Level(SMALLEST_HOST_RISE, LARGEST_HOST_RISE, stairs=3) for _ in range(2)]
        self._due, self._due_tick, self._modules = 0.0, FIRST_HOST_TICK, 0

    def has_risen(self, tick: int) -> bool:
        """malloc's count walks its free lists, so it is read only as often as is cheap."""
        started = time.monotonic()
        if tick < FIRST_HOST_TICK or (started < self._due and tick < self._due_tick):
            return False
        if len(sys.modules) != self._modules:  # imports grow the heap too
            self._modules = len(sys.modules)
            self._forget()
        risen = list(map(Level.has_risen, self._levels, self._read()))
        self._due = started + (time.monotonic() - started) / HOST_SAMPLING_SHARE
        self._due_tick = tick * 3 // 2  # so that a short job gets a few readings too
        return any(risen)

    def captured(self, fruitful: bool) -> None:
        for level in self._levels:
            level.captured(fruitful)
        self._forget()  # the capture itself has disturbed them

    def _forget(self) -> None:
        for level in self._levels:
            level.mark = None


class Trigger:
    """Ticks are steps, or slices of time. While growth lasts, the gap between captures doubles."""

    def __init__(self, budget: Budget, read_host: Callable[[], tuple[int, int]]) -> None:
        self.budget = budget
        self._tensors = Level(SMALLEST_RISE, LARGEST_RISE, stairs=1)
        self._host = HostMemory(read_host)
        self._tick = self._due = self._last_rise = 0
        self._gap, self._last_floor = 2, 0
        self._rise_per_tick = 0.0
        self._follows_host = False  # which is read too rarely to prompt each capture of a verdict

    def is_due(self, floor: int, ticks: int = 1) -> bool:
        """`floor` is the least that was live during the last of these ticks."""
        self._tick += ticks
        if self._tick < 2:  # the first makes optimizer state and workspaces
            return False
        if self._tensors.has_risen(floor):
            self._follows_host = False
            self._restart_for_a_new_leak(floor)
            return self._tick >= self._due and self.budget.allows()
        if self._tick < self._due:
            return False
        if self._follows_host:
            return self.budget.allows()
        self._follows_host = self._host.has_risen(self._tick) and self.budget.allows(urgent=False)
        return self._follows_host

    def ticks_to_sleep(self) -> int:
        """Unless the floor rises."""
        return 1 if self._follows_host else 1 + self._tick // 8

    def _restart_for_a_new_leak(self, floor: int) -> None:
        rise, quiet = floor - self._last_floor, self._tick - self._last_rise
        is_faster = quiet == 1 and rise > 2 * self._rise_per_tick + (256 << 10) > 256 << 10
        if (quiet > MEMORY_TICKS or is_faster) and self._gap > MEMORY_TICKS:
            self._gap, self._due = 2, 0
        self._rise_per_tick += (max(rise, 0) / quiet - self._rise_per_tick) / 8
        self._last_rise, self._last_floor = self._tick, floor

    def captured(self, fruitful: bool) -> None:
        self._tensors.captured(fruitful)
        self._host.captured(fruitful)
        self._due = self._tick + self._gap
        self._follows_host &= fruitful and self._gap < MEMORY_TICKS
        self._gap = 2 * self._gap if fruitful else 2
