"""profile: logs every allocation of one step, and explains its peak."""

import os
from collections.abc import Callable

from graphtrace.errors import GraphtraceError
from graphtrace.explain.diagnosis import Diagnosis
from graphtrace.growth.history import History
from graphtrace.growth.suspect import Look
from graphtrace.model.evidence import Setting
from graphtrace.model.verdict import Status
from graphtrace.peak.replay import Log
from graphtrace.peak.summary import explain_peak
from graphtrace.reports.finding import Finding
from graphtrace.reports.profile import Profile
from graphtrace.runtime import tracing
from graphtrace.runtime.capture import capture, sites_of
from graphtrace.runtime.errors import is_from_signal_handler
from graphtrace.runtime.native.loader import extension
from graphtrace.snapshots.decode import device_name
from graphtrace.snapshots.wire import Message


def profile(step: Callable[[], object], warmup: int = 1, device: object = None) -> Profile:
    """Calls `step` warmup + 1 times, and explains the last call's peak.

    The warm-up makes optimizer state, and shows what one step leaves to the next. `device` defaults
    to the CUDA device with the highest peak, or else the CPU.
    """
    if not callable(step):
        raise TypeError(f"profile() takes a function that runs one step, not {type(step).__name__}")
    if warmup < 0:
        raise ValueError(f"profile() needs warmup >= 0, not {warmup}")
    with tracing.driving_steps() as mark_step:
        for _ in range(warmup - 1):
            step()
            mark_step()
        recording = Recording()
        try:
            if warmup:
                step()
                mark_step()
                recording.begin_step()
            step()
            mark_step()
        except BaseException:
            extension().stop_log()
            raise
        return recording.finish(None if device is None else str(device))


class Recording:
    """The log also covers the step before, which is where the blocks that it left were saved."""

    def __init__(self) -> None:
        self._history: History | None = None
        self._before, self._position = Diagnosis(capture()), 0
        extension().start_log()

    def begin_step(self) -> None:
        self._history = History()
        self._before, self._position = Diagnosis(capture()), extension().log_position()

    def finish(self, device: str | None = None, error: BaseException | None = None) -> Profile:
        message = Message.of(extension().stop_log())
        if message.number("overflowed"):
            raise GraphtraceError("this step is too long to profile: the limit is 5 million events")
        after = Diagnosis(capture(error=error))
        events = message.table("events")
        devices = {index: device_name(index) for index in set(events["device"].tolist())}
        log = Log(events, devices, sites_of(message), self._position)
        growing = None
        if history := self._history:
            history.remember(self._before.ledger)
            history.observe(after, Look(Setting.COMPARED, is_last=True))
            older = [each for each in history.tracks if len(each.evidence.readings) > 1]
            growing = [Finding.of(each.finding) for each in older if each.status != Status.HOLDER]
        return Profile(**explain_peak(log, self._before.heap, after, device), growing=growing)


class ScriptProfiler:
    """Profiles the chosen step of a program, or the whole of one that has no steps."""

    def __init__(self, chosen: int, show: Callable[[Profile], None]) -> None:
        self._chosen, self._show, self._pid = chosen, show, os.getpid()
        self._recording: Recording | None = None
        self._steps = 0
        self._failure: Exception | None = None
        tracing.start(deep=True)
        tracing.set_step_listener(self._on_step)
        self._on_step(0)

    def _on_step(self, step: int) -> None:
        self._steps = step
        try:
            if step == max(self._chosen - 2, 0):
                self._recording = Recording()
            elif self._recording and step == self._chosen - 1:
                self._recording.begin_step()
            elif self._recording and step == self._chosen:
                self._end(self._recording, None)
        except Exception as error:  # kept for the end, so that the program is not disturbed
            if is_from_signal_handler(error):
                raise
            self._failure = error

    def _end(self, recording: Recording, error: BaseException | None) -> None:
        self._recording = None
        tracing.set_step_listener(None)
        profile = recording.finish(error=error)
        tracing.leave(deep=True)
        self._show(profile)

    def finish(self, error: BaseException | None) -> None:
        if os.getpid() != self._pid:
            return
        if self._failure:
            raise self._failure
        died = error is not None and not isinstance(error, SystemExit)
        if self._recording and (died or not self._steps):
            self._end(self._recording, error)
        elif self._steps < self._chosen:
            raise GraphtraceError(
                f"the program took {self._steps} steps, so there is no step {self._chosen}"
            )
