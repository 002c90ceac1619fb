"""Records a run for a profile: drains the event log, probes variables, and captures near peaks."""

import os
import sys
import threading
import time
from pathlib import Path
from types import FrameType

from graphtrace.errors import GraphtraceError
from graphtrace.explain.diagnosis import Diagnosis
from graphtrace.growth.history import History
from graphtrace.growth.suspect import Look
from graphtrace.model.evidence import Setting
from graphtrace.model.verdict import Status
from graphtrace.peak.replay import Replay
from graphtrace.peak.summary import Names, choose_device, explain_peak
from graphtrace.remedies import ranking
from graphtrace.reports.finding import Finding
from graphtrace.reports.profile import Profile
from graphtrace.runtime import errors, hooks
from graphtrace.runtime.capture import capture
from graphtrace.runtime.failure import shortage_of
from graphtrace.runtime.native.loader import extension
from graphtrace.runtime.probe import Probe
from graphtrace.snapshots import decode
from graphtrace.snapshots.wire import Message
from graphtrace.source.program import Program

SMALLEST_CAPTURED_PEAK, RISE_BETWEEN_CAPTURES = 1 << 20, 1.2
FREE_CAPTURE_SECONDS, SHARE_FOR_CAPTURES = 2.0, 0.1


class Recording:
    def __init__(self, wanted_peak: int | None) -> None:
        hooks.require(hooks.NODES, hooks.SAVES, purpose="a profile")
        self._wanted_peak = wanted_peak
        before, native = Diagnosis(capture(with_host=False)), extension()
        assert before.heap.sources.texts
        self._program, self._names = Program(before.heap.sources.texts, Path.cwd()), Names()
        self._probe, self._replay = Probe(self._program), Replay(before.heap)
        self._names.learn(self._replay, before, is_near_peak=True)
        self._history: History | None = None
        self._failure: Exception | None = None
        self._busy, self._pid = threading.Lock(), os.getpid()
        self._modules: dict[tuple[int, int], str] = {}
        self._cleared: set[object] = set()
        self._captured_peak, self._started, self._seconds_capturing = 0, time.monotonic(), 0.0
        self._has_seen_a_step = False
        self._follows_lines = sys.gettrace() is None
        native.start_log(True)
        evaluator = sys.modules["torch"]._C._dynamo.eval_frame.set_eval_frame
        native.follow_lines(self.look, evaluator, self._follows_lines)

    def look(self, frame: FrameType | None) -> None:
        """No fault of ours leaves it: one is kept for the end, so that the program goes on."""
        if os.getpid() != self._pid:
            extension().stop_log()
        elif not self._failure and self._busy.acquire(blocking=False):
            try:
                self._drain()
                self._capture_if_higher()
                if frame:
                    self._probe_variables(frame)
            except Exception as error:
                if errors.is_from_signal_handler(error):
                    raise
                self._failure = error.with_traceback(None)
            finally:
                self._busy.release()

    def _drain(self) -> None:
        if content := extension().drain_log():
            message = Message.of(content)
            if message.number("overflowed"):
                raise GraphtraceError(
                    "one native call made too many events: the limit is 5 million"
                )
            self._replay.play(message.table("events"))

    def _probe_variables(self, frame: FrameType) -> None:
        replay, lines = self._replay, list(self._probe.lines(frame))
        replay.place = tuple(line for _, line in lines)
        sighting = self._probe.look(lines)
        replay.needed.update(sighting.unsafe)
        for address, drops in sighting.freed:
            replay.could_free(address, drops)
        if replay.has_new_gradients:
            replay.has_new_gradients, self._cleared = False, set()
        for its_frame, line in lines:
            if line.clearing and line.clearing not in self._cleared:
                self._cleared.add(line.clearing)
                for address in self._probe.gradients(its_frame, line.clearing):
                    replay.could_free(address, [line.clearing])

    def _capture_if_higher(self) -> None:
        """Just after a peak, most of what was there still has the same names."""
        peak, started = sum(each.peak for each in self._replay.devices.values()), time.monotonic()
        allowed = FREE_CAPTURE_SECONDS + SHARE_FOR_CAPTURES * (started - self._started)
        is_higher = peak > max(SMALLEST_CAPTURED_PEAK, RISE_BETWEEN_CAPTURES * self._captured_peak)
        is_main = threading.current_thread() is threading.main_thread()
        has_first_state = self._replay.window.step > 0 and not self._has_seen_a_step
        if is_main and (has_first_state or (is_higher and self._seconds_capturing < allowed)):
            self._captured_peak, self._has_seen_a_step = peak, self._replay.window.step > 0
            self._learn(is_near_peak=True)
            self._seconds_capturing += time.monotonic() - started

    def _learn(self, is_near_peak: bool, error: BaseException | None = None) -> Diagnosis:
        now = Diagnosis(capture(error=error, with_host=False))
        self._drain()
        self._names.learn(self._replay, now, is_near_peak)
        self._modules |= now.heap.module_paths  # while the modules last
        return now

    def begin_step(self, compare: bool) -> None:
        """Leaves out all that came before. With `compare`, what grows from here is told too."""
        with self._busy:
            self._drain()
            self._replay.forget_peaks()
            self._history = History() if compare else None
            if self._history:
                self._history.remember(self._learn(is_near_peak=True).ledger)

    def finish(
        self, device: str | None, error: BaseException | None, is_whole_run: bool
    ) -> Profile:
        with self._busy:
            try:
                if self._failure:
                    raise self._failure
                after = self._learn(is_near_peak=False, error=error)
                names = decode.Names(self._modules, self._program.texts.cell_names)
                sites = decode.read_sites(Message.of(extension().log_names()), names)
            finally:
                extension().stop_log()
        replay, is_complete = self._replay, is_whole_run and not errors.is_failure(error)
        replay.close_window()
        name = choose_device(replay, device)
        record = explain_peak(replay, name, self._names, sites, after, self._program, is_complete)
        notes = ["a debugger or coverage is tracing, so dead variables were not looked for"]
        return Profile(
            **vars(record),
            remedies=ranking.for_run(replay, name, sites, self._wanted_peak),
            growing=self._growing(after),
            is_whole_run=is_whole_run,
            out_of_memory=shortage_of(error, after),
            timeline=after.heap.moment.timeline,
            notes=[*after.heap.moment.notes, *notes * (not self._follows_lines)],
        )

    def _growing(self, after: Diagnosis) -> list[Finding] | None:
        if not self._history:
            return None
        self._history.observe(after, Look(Setting.COMPARED, is_last=True))
        older = [each for each in self._history.tracks if len(each.evidence.readings) > 1]
        return [Finding.of(each.finding) for each in older if each.status != Status.HOLDER]
