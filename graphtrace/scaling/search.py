"""Finds the largest n that fits: a few small runs, a prediction, and a run that checks it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from graphtrace.errors import FitError, TrialFailed
from graphtrace.model import units
from graphtrace.model.fit import Check, FitRecord, Point
from graphtrace.scaling import curves
from graphtrace.scaling.budget import LARGEST_N, Budget
from graphtrace.scaling.trace import Conditions, End, Run, Trace

SIZES, OTHER_SIZES = (2, 3, 4), (32, 64, 96)
MOST_CHECKS, NEARBY = 6, (0.8, 0.9, 0.7)
CLOSE, TOLERABLE = 0.005, 0.1  # errors of a prediction
LARGEST_CONTEXT, KERNELS = 1 << 30, 256 << 20  # a GPU loads kernels as it first needs them
LARGEST_CPU_CHECK = 512 << 20  # over the smallest run, since a larger step takes long
MARGIN_OF_MODEL, MARGIN_OF_SETTINGS = 0.015, 0.05


class Search:
    def __init__(self, run: Callable[[int], Run], memory: int | None, sizes: Sequence[int]) -> None:
        if sizes and (len(set(sizes)) != 3 or min(sizes) < 1):
            raise FitError(f"fit needs three different sizes of 1 or more, not {list(sizes)}")
        self._run, self._memory, self._given = run, memory, sorted(set(sizes))
        self._traces: dict[int, Trace] = {}
        self._ran_out_at, self._unit, self._margin = LARGEST_N, 1, 0.0
        self._check: Check | None = None
        self._is_hopeful = False
        self._notes: list[str] = []
        self._conditions = Conditions(End.FINISHED, "cpu", 0)

    def result(self) -> FitRecord:
        self._sample()
        if len(self._traces) < 3:
            return self._among_runs()
        self._weigh_doubts()
        curve = curves.through(self._traces)
        if curve.peak(LARGEST_N) == curve.peak(max(self._traces)):
            sizes = ", ".join(map(str, self._traces))
            raise FitError(f"the peak is the same at n = {sizes} and beyond: n changes no tensor")
        curve, largest = self._checked(curve)
        return self._record(curve, largest)

    def _sample(self) -> None:
        try:
            self._run_all(self._given or SIZES)
        except TrialFailed as first:
            if self._given:
                raise
            self._traces.clear()  # a length may have a least value, or a divisor
            try:
                self._run_all(OTHER_SIZES)
            except TrialFailed:
                raise first from None
            self._notes.append(f"it failed at n = {first.n}, so only multiples of 32 were tried")
        self._unit = math.gcd(*self._traces) if len(self._traces) == 3 else 1

    def _run_all(self, sizes: Sequence[int]) -> None:
        for n in sizes:
            if not self._try(n):
                if 1 not in (n, *self._traces):
                    self._try(1)
                return

    def _try(self, n: int) -> Trace | None:
        run = self._run(n)
        if not self._traces:
            self._conditions = run.conditions
        if run.conditions.end == End.OUT_OF_MEMORY:
            self._ran_out_at = min(self._ran_out_at, n)
            return None
        if not len(run.trace.size):
            raise FitError("the program made no tensors in its own process")
        if run.conditions.end == End.TOO_LONG:
            raise FitError(
                f"at n = {n} the program was still growing when it was stopped, and had taken no "
                "steps: call graphtrace.step() at the end of each, or give it less data"
            )
        self._traces[n] = run.trace
        return run.trace

    @property
    def _is_at_hand(self) -> bool:
        """The memory that is asked about is no more than this device has."""
        return (self._memory or 0) <= self._conditions.room + self._conditions.outside

    def _budget(self, memory: int | None) -> Budget:
        """Of a card that has `memory` in all, or of the one at hand."""
        seen = self._conditions
        size = seen.room if memory is None else memory - min(seen.outside, LARGEST_CONTEXT)
        size -= KERNELS * bool(seen.outside)
        size = int(size * (1 - self._margin))
        return Budget(size, seen.device != "cpu", seen.is_expandable, self._is_hopeful)

    def _fits_at_no_size(self, needed: int | None) -> FitError:
        has = units.size(self._memory or self._conditions.room)
        why = f"it needs {units.size(needed)} at n = 1" if needed else "it ran out at n = 1"
        return FitError(
            f"no n fits in {has}: {why}. `graphtrace profile` shows what takes the memory"
        )

    def _among_runs(self) -> FitRecord:
        """The device at hand is too small for three runs."""
        if not self._is_at_hand:
            raise FitError(
                f"it runs out of memory here at n = {self._ran_out_at}, and a prediction for a "
                "larger card needs three sizes that run"
            )
        budget = self._budget(self._memory)
        fitting = {n: r for n, trace in self._traces.items() if (r := budget.reserved(trace))}
        if not fitting:
            raise self._fits_at_no_size(self._traces[1].peak if 1 in self._traces else None)
        largest, points = max(fitting), [Point(n, t.peak, True) for n, t in self._traces.items()]
        peak, per_item = self._traces[largest].peak, 0
        if largest - 1 in self._traces:
            per_item = peak - self._traces[largest - 1].peak
        return FitRecord(
            self._conditions.device,
            self._memory or self._conditions.room,
            largest,
            peak,
            reserved_bytes=fitting[largest],
            fixed_bytes=peak - per_item * largest,
            bytes_per_item=per_item,
            points=sorted(points, key=lambda each: each.n),
            notes=self._notes + self._unseen(),
        )

    def _add_margin(self, share: float, why: str) -> None:
        if not any(each.endswith(why) for each in self._notes):
            self._margin += share
            self._notes.append(f"{share:.1%} of the memory is left unused, since {why}")

    def _weigh_doubts(self) -> None:
        first, last = self._traces[min(self._traces)], self._traces[max(self._traces)]
        if (spread := _spread(first, last)) > TOLERABLE:
            raise FitError(
                f"the steps of one run differ by {spread:.0%} in what they allocate, so a few of "
                "them do not show the worst. If lengths vary, pad each batch to the longest for "
                "this run. If memory grows from step to step, `graphtrace run` says why"
            )
        if spread > CLOSE:
            self._add_margin(2 * spread, "sizes differ from step to step")
        if self._conditions.has_other_settings:
            self._add_margin(
                MARGIN_OF_SETTINGS, "the allocator's settings are not the modelled ones"
            )

    def _largest(self, curve: curves.Curve) -> int:
        if not curve.is_exact and not self._is_at_hand and self._conditions.device != "cpu":
            self._add_margin(MARGIN_OF_MODEL, "n changes how many tensors there are")
        budget = self._budget(self._memory)
        largest = budget.largest(
            curve, self._unit, self._ran_out_at if self._is_at_hand else LARGEST_N
        )
        while largest in self._traces and not budget.reserved(self._traces[largest]):
            largest = budget.largest(curve, self._unit, largest)
        if not largest:
            raise self._fits_at_no_size(curve.peak(1))
        return largest

    def _size_to_check(self, curve: curves.Curve, largest: int, below: int) -> int:
        here = self._budget(None)
        if not here.is_cached:
            most = self._traces[min(self._traces)].peak + LARGEST_CPU_CHECK
            here = replace(here, bytes=min(here.bytes // 2, most))
        return here.largest(curve, self._unit, min(largest + 1, below, self._ran_out_at))

    def _checked(self, curve: curves.Curve) -> tuple[curves.Curve, int]:
        """A run that needs more than predicted corrects the curve. One that needs less may not."""
        below, doubt, has_moved = LARGEST_N, "", False
        self._is_hopeful = self._memory in (None, self._conditions.room + self._conditions.outside)
        for attempt in range(MOST_CHECKS):
            largest, known = self._largest(curve), max(self._traces)
            n = self._size_to_check(curve, largest, below)
            if not n or n in self._traces:
                break
            try:
                trace = self._try(n)
            except TrialFailed as failure:
                below = math.isqrt(n * known) + 1
                doubt = doubt or f"it failed at n = {n:,} for another reason: {failure.last_words}"
                continue
            self._is_hopeful &= bool(trace)
            if not trace and curve.is_exact and not has_moved:
                self._ran_out_at, has_moved = LARGEST_N, True
                curve = self._curve_below(n)
                continue
            if not trace:
                self._ran_out_at = n - int(0.01 * attempt * n)
                continue
            check = Check(n, curve.peak(n), trace.peak)
            if check.error < -TOLERABLE and below == LARGEST_N and not self._has_scaled(n):
                del self._traces[n]
                below = math.isqrt(n * known) + 1
                doubt = f"at n = {n:,} it needed less than predicted: its data may be too few"
                continue
            self._check = check
            if abs(check.error) > CLOSE:
                is_first = not has_moved and (curve.is_exact or abs(check.error) > TOLERABLE)
                has_moved = True
                curve = self._curve_below(n) if is_first else curves.through(self._traces)
            elif not curve.is_exact and not has_moved:
                # This run's blocks lie more like the answer's than a small run's do.
                curve, has_moved = curves.through(self._traces), True
            elif self._largest(curve) == largest:
                break
        self._notes += [doubt] * bool(doubt)
        return curve, self._trusted(curve)

    def _has_scaled(self, n: int) -> bool:
        """Its first step allocated as much in all as small runs predict, so it had the data."""
        ns = sorted(self._traces)[:3]
        traces = [self._traces[each] for each in (*ns, n)]
        *small, whole = (t.size[t.step == 0].sum(keepdims=True) for t in traces)
        expected = curves.Polynomials(ns, small)(n)
        return bool(len(self._traces[n].steps) and whole >= (1 - TOLERABLE) * expected)

    def _curve_below(self, n: int) -> curves.Curve:
        """Kernels switch with size, so this one goes through runs that are near `n`."""
        for share in NEARBY[: 3 - (n in self._traces)]:
            size = max(int(share * n) // self._unit, 1) * self._unit
            if size not in self._traces:
                self._try(size)
        return curves.through(self._traces)

    def _trusted(self, curve: curves.Curve) -> int:
        largest, check = self._largest(curve), self._check
        if largest in self._traces:
            return largest
        self._is_hopeful = False
        has_been_wrong = self._is_at_hand and self._ran_out_at < LARGEST_N
        if has_been_wrong:  # about this very card, so only a size that has run will do
            budget = self._budget(self._memory)
            return max((n for n, t in self._traces.items() if budget.reserved(t)), default=largest)
        if not check:
            self._notes.append("no larger run could check the prediction here")
        elif abs(check.error) > TOLERABLE:
            raise FitError(
                f"memory does not follow n closely enough to predict: at n = {check.n:,} it needed "
                f"{units.size(check.measured_bytes)}, not {units.size(check.predicted_bytes)}. "
                "Sizes may depend on the data, or kernels may change with n"
            )
        elif check.measured_bytes != check.predicted_bytes and abs(check.error) > CLOSE / 10:
            self._add_margin(2 * abs(check.error), "the last check differed from its prediction")
        return self._largest(curve)

    def _unseen(self) -> list[str]:
        steps = units.counted(len(self._traces[min(self._traces)].steps), "step")
        stopped = {End.STEPS: f"after {steps}", End.REPEATING: "once it only repeated itself"}
        notes = ["only tensors are counted"] * (self._conditions.device == "cpu")
        if when := stopped.get(self._conditions.end):
            notes.append(
                f"it was stopped {when}, so nothing later was seen, such as an evaluation or a "
                "larger batch"
            )
        return notes

    def _record(self, curve: curves.Curve, largest: int) -> FitRecord:
        budget, measured = self._budget(self._memory), self._traces.get(largest)
        reserved = budget.reserved(measured) if measured else budget.predicted(curve, largest)
        assert reserved
        # The peak may lie elsewhere in the step at another n, so these hold near the answer.
        near = [largest + at * self._unit for at in range(3)]
        first, second, third = map(curve.peak, near)
        squared = max(third - 2 * second + first, 0) / (2 * self._unit**2)
        per_item = (second - first) / self._unit - squared * (near[0] + near[1])
        expandable = None
        if budget.is_cached and not budget.is_expandable:
            expandable = replace(budget, is_expandable=True, is_hopeful=False).largest(
                curve, self._unit
            )
        shown = {max(largest * at // 4 // self._unit, 1) * self._unit for at in range(1, 5)}
        points = [
            Point(
                n, self._traces[n].peak if n in self._traces else curve.peak(n), n in self._traces
            )
            for n in sorted({*shown, *self._traces})
        ]
        return FitRecord(
            self._conditions.device,
            self._memory or self._conditions.room,
            largest,
            measured.peak if measured else curve.peak(largest),
            reserved,
            round(first - per_item * largest - squared * largest**2),
            per_item,
            squared,
            expandable,
            self._margin,
            self._check,
            points,
            self._notes + self._unseen(),
        )


def _spread(first: Trace, last: Trace) -> float:
    """How far steps differ, as a share of what n adds. The first step makes state, and is apart."""
    if len(last.steps) < 3:
        return 0
    sizes = [int(last.size[last.step == at].sum()) for at in range(len(last.steps))]
    start = [int(first.size[first.step == at].sum()) for at in range(len(first.steps))]
    added = max(4 * (max(sizes[1:]) - min(start[1:], default=0)) // 2, 1)
    peaks = last.step_peaks()[1:]
    growth = (peaks[-1] - max(peaks[:-1])) / max(peaks)
    return float(max(np.ptp(sizes[1:]) / min(added, max(sizes[1:]) or 1), growth))
