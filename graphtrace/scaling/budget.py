"""Whether a trace fits in an amount of memory, and the largest n whose prediction does."""

from dataclasses import dataclass

from graphtrace.peak.allocator import Allocator
from graphtrace.scaling.curves import Curve
from graphtrace.scaling.trace import Trace

LARGEST_N = 1 << 30
MORE_STEPS = 6
STRIDE = 0.004  # of n, between two sizes that are tried


@dataclass(frozen=True)
class Budget:
    bytes: int
    is_cached: bool  # by CUDA's allocator. The CPU's has no cache of its own.
    is_expandable: bool = False
    is_hopeful: bool = False  # one order of equal blocks is enough, since a run will show

    def reserved(self, trace: Trace, extra: int = 0) -> int | None:
        """What the trace takes, beside `extra` bytes. None if it runs out."""
        if trace.peak + extra > self.bytes:
            return None
        if not self.is_cached:
            return trace.peak + extra
        trace, found = trace.continued(MORE_STEPS), []
        for newest_first in (False, True):
            size = trace.reserved(Allocator(self.bytes - extra, self.is_expandable, newest_first))
            if size is None and not self.is_hopeful:
                return None
            found += [size + extra] if size is not None else []
        return max(found, default=None)

    def predicted(self, curve: Curve, n: int) -> int | None:
        trace = curve.trace(n)
        return self.reserved(trace, max(curve.peak(n) - trace.peak, 0))

    def largest(self, curve: Curve, unit: int, below: int = LARGEST_N) -> int:
        """A multiple of `unit`, or 0. A size may run out where a larger one fits."""
        low, high = 0, (below - 1) // unit + 1
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (middle, high) if curve.peak(middle * unit) <= self.bytes else (low, middle)
        while low and self.predicted(curve, low * unit) is None:
            low -= max(int(STRIDE * low), 1)
        return low * unit
