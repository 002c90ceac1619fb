"""The one per-process loop behind every Watcher: samples counters, captures, and judges."""

import contextlib
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Protocol

from graphtrace.explain.diagnosis import Diagnosis
from graphtrace.heap.ledger import Ledger
from graphtrace.model.finding import Finding
from graphtrace.reports.report import Report
from graphtrace.runtime import tracing
from graphtrace.runtime.capture import capture
from graphtrace.runtime.columns import device_name
from graphtrace.runtime.native.loader import extension
from graphtrace.snapshots.heap import NODE_WEIGHT
from graphtrace.supervisor.merge import measured
from graphtrace.watcher import machine, out_of_memory, verdicts
from graphtrace.watcher.trigger import Budget, Trigger

TICK_SECONDS, STEPPED_TICK_SECONDS = 0.1, 0.5
TICKS_IN_FLOOR = 10
CAPTURES_PER_LOOP = 3
HOLDERS_IN_FILES = 20


class Output(Protocol):
    def on_tick(self) -> None: ...
    def wants_dump(self) -> bool: ...
    def on_dump(self, now: Diagnosis) -> None: ...
    def on_report(self, report: Report, now: Diagnosis) -> None: ...
    def on_leak(self, leak: Finding) -> None: ...


class Monitor:
    def __init__(self, follow_loops: bool) -> None:
        """`follow_loops` also captures where allocations pile up, for scripts too short to time."""
        self.outputs: list[Output] = []
        self.verdicts = verdicts.Verdicts()
        self.started = time.time()
        self.seconds_capturing = 0.0
        self.captures = 0
        self._native = extension()
        self._by_step = Trigger(Budget(0.005, 14), machine.host_bytes)
        self._by_time = Trigger(Budget(0.005, 10), machine.host_bytes)
        self._loop_budget, self._failure_budget = Budget(0.001, 15), Budget(0.001, 1)
        self._busy, self._stopped = threading.Lock(), threading.Event()
        self._announced = set[str]()
        self._failure: out_of_memory.Failure | None = None
        self._last_ring = (-1, 0)  # step, times rung
        self._at_frame_exit: Diagnosis | None = None
        self._step, self._dump_is_waiting = 0, False
        self._headroom = machine.Headroom()
        self._headroom.take()
        self._has_lacked_memory = False

        tracing.start()
        tracing.set_step_listener(self._on_step)
        self._native.listen(self, follow_loops)
        threading.Thread(target=self._run, name="graphtrace", daemon=True).start()

    def stop(self) -> None:
        if not self._stopped.is_set():
            self._stopped.set()
            tracing.set_step_listener(None)
            self._native.listen(None, False)
            tracing.leave(deep=False)

    def close(self, error: BaseException | None, output: Output) -> Report | None:
        """The last report for one output. `error` is what ended the job."""
        with self._working(wait=True) as free:
            if not free:
                return None
            cause = out_of_memory.find_error(error)
            failure = cause and out_of_memory.failure_behind(cause, self._failure)
            now = Diagnosis(failure.heap) if failure and failure.heap else self._capture(error)
            self.verdicts.close(now)
            leaks = self.verdicts.all()
            facts = cause and failure and out_of_memory.explain(now, failure, cause, leaks)
            if not cause and (before := self._at_frame_exit) and _live(before) > 2 * _live(now):
                now = before  # the memory went with a function's locals
            report = self._report(now, leaks)
            report.out_of_memory = facts or None
            output.on_report(report, now)
            self._announce(report.leaks)
            return report
        return None

    def _on_step(self, step: int, floor: int) -> int:
        if self._by_step.is_due(floor, max(step - self._step, 1)):
            self._examine(self._by_step, self.verdicts.stepped, self.verdicts.after_step)
        if self._dump_is_waiting:
            self._dump()
        self._step = step
        return step + self._by_step.ticks_to_sleep()

    def _run(self) -> None:
        floors = deque[int](maxlen=TICKS_IN_FLOOR)  # one tick may fall inside one request
        while not self._stopped.wait(STEPPED_TICK_SECONDS if self._step else TICK_SECONDS):
            with self._guarded():
                if self._dump_is_waiting:  # no step boundary has come to do it at
                    self._dump()
                for output in list(self.outputs):
                    output.on_tick()
                self._dump_is_waiting = any(output.wants_dump() for output in self.outputs)
                self._native.wake()  # a quiet job's steps would otherwise go unheard for long
                if self._step or tracing.is_driven() or self._busy.locked():
                    continue
                self.on_pile_up()  # in case the main thread is blocked, and cannot hear the alarm
                floors.append(self._native.sample()[3])
                if self._by_time.is_due(min(floors)):
                    self._examine(self._by_time, self.verdicts.timed, self.verdicts.after_time)

    def _examine(
        self,
        trigger: Trigger,
        ledgers: list[Ledger],
        judge: Callable[[Diagnosis], list[Finding] | None],
    ) -> None:
        with self._working(trigger.budget) as free:
            if free:
                now, previous = self._capture(), ledgers[-1:]
                found = judge(now) or []
                trigger.captured(fruitful=not previous or verdicts.has_growth(now, previous[0]))
                self._publish(now, previous, found)

    def on_pile_up(self) -> None:
        """From the allocator, through a pending call: some line's allocations have doubled."""
        if self._busy.locked() or tracing.is_driven():
            return
        rung, born = self._native.take_pile_up()
        step, loop = self._native.counters()[0], self.verdicts.loop
        if not rung:
            return
        # In a job with steps, only a loop that doubles within one of them is news.
        is_within_step = not step or (step == self._last_ring[0] and rung > self._last_ring[1])
        is_new_loop = not loop or born >= loop[-1].clock or (loop[-1].step or 0) != step
        is_further = rung > self._last_ring[1] and len(loop) < CAPTURES_PER_LOOP
        if is_new_loop or rung > self._last_ring[1]:
            self._last_ring = step, rung
        if is_within_step and (is_new_loop or is_further) and self._loop_budget.allows():
            with self._working(self._loop_budget) as free:
                if free:
                    if is_new_loop:
                        loop.clear()
                    now, previous = self._capture(), loop[-1:]
                    self.verdicts.after_pile_up(now)
                    self._publish(now, previous, [])

    def on_frame_exit(self) -> None:
        """A function whose locals were growing is returning: the last chance to see them."""
        with self._working() as free:
            if free:
                now = self._at_frame_exit = self._capture()
                self.verdicts.close(now, exiting=True)
                self._publish(now, [], [])

    def on_out_of_memory(self, device: int, size: int) -> None:
        """Before the error is raised. It may be one of many that the program retries after."""
        self._failure = failure = out_of_memory.Failure(device_name(device), size)
        with self._guarded():
            failure.read_allocator()
        if self._failure_budget.allows():
            with self._working(self._failure_budget) as free:
                if free:
                    failure.heap = capture()

    def _dump(self) -> None:
        with self._working() as free:
            if free:
                self._dump_is_waiting = False
                now = self._capture()
                for output in filter(lambda each: each.wants_dump(), self.outputs):
                    output.on_report(self._report(now, self.verdicts.all()), now)
                    output.on_dump(now)

    def _capture(self, error: BaseException | None = None) -> Diagnosis:
        if (
            self._at_frame_exit
            and self._native.counters()[2] > self._at_frame_exit.ledger.clock + 1000
        ):
            self._at_frame_exit = None  # the job has moved on
        job_time = time.time() - self.seconds_capturing  # rates leave our own time out
        now = Diagnosis(capture(error=error))
        now.ledger.time = job_time
        self.captures += 1
        return now

    def _publish(self, now: Diagnosis, previous: list[Ledger], suspects: list[Finding]) -> None:
        for address in verdicts.growing_frames(now, previous[0]) if previous else []:
            self._native.watch_frame_exit(address)
        report = self._report(now, self.verdicts.all())
        for output in self.outputs:
            output.on_report(report, now)
        self._announce([*self.verdicts.leaks.values(), *suspects])

    def _report(self, now: Diagnosis, leaks: list[Finding]) -> Report:
        for leak in leaks:
            if leak.seconds_left is None:
                leak.seconds_left = _seconds_left(
                    leak, now.ledger, self.started + self.seconds_capturing
                )
        span = measured(self._native.counters()[0], time.time() - self.started)
        return Report.of(now, leaks, span, HOLDERS_IN_FILES)

    def _announce(self, leaks: list[Finding]) -> None:
        for leak in leaks:
            if leak.fingerprint not in self._announced:
                self._announced.add(leak.fingerprint)
                for output in self.outputs:
                    output.on_leak(leak)

    @contextlib.contextmanager
    def _working(self, budget: Budget | None = None, wait: bool = False) -> Iterator[bool]:
        """Yields whether this thread may capture now. One at a time, and none after a fault."""
        if self._stopped.is_set() or not self._busy.acquire(timeout=120 if wait else 0):
            yield False
            return
        started = time.monotonic()
        self._headroom.release()
        try:
            with self._guarded():
                yield True
        finally:
            self.seconds_capturing += time.monotonic() - started
            if budget:
                budget.spend(time.monotonic() - started)
            self._headroom.take()
            self._busy.release()

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except MemoryError:
            if not self._has_lacked_memory:
                self._has_lacked_memory = True
                print("graphtrace: too little memory is left for a capture", file=sys.stderr)
        except Exception as error:
            if not self._stopped.is_set():
                self.stop()
                print(
                    f"graphtrace: tracing is off after an internal error: {error!r}",
                    file=sys.stderr,
                )


def _live(diagnosis: Diagnosis) -> int:
    return int(diagnosis.heap.weight.sum())


def _seconds_left(leak: Finding, ledger: Ledger, started: float) -> float | None:
    device = max(leak.bytes_by_device, key=leak.bytes_by_device.__getitem__, default="cpu")
    rate = leak.bytes_per_second or 0
    if leak.nodes_per_step and not leak.bytes_per_step and ledger.step:
        device, rate = (
            "cpu",
            NODE_WEIGHT * leak.nodes_per_step * ledger.step / (time.time() - started),
        )
    return machine.free_bytes(device) / rate if rate > 0 else None
