"""profile: logs every allocation of a step or a run, and explains its peak."""

import os
from collections.abc import Callable

from graphtrace.errors import GraphtraceError
from graphtrace.model import units
from graphtrace.recording import Recording
from graphtrace.reports.profile import Profile
from graphtrace.runtime import errors, tracing
from graphtrace.runtime.native.loader import extension


def profile(
    step: Callable[[], object],
    warmup: int = 1,
    device: object = None,
    memory: int | str | None = None,
) -> Profile:
    """Calls `step` warmup + 1 times, and explains the last call's peak.

    The warm-up makes optimizer state, and shows what one step leaves to the next. `device` defaults
    to the CUDA device with the highest peak, or else the CPU. If a call runs out of memory, the
    profile is of the part that ran. With `memory`, checkpointing is offered for the fewest blocks
    that bring the peak down to it.
    """
    if not callable(step):
        raise TypeError(f"profile() takes a function that runs one step, not {type(step).__name__}")
    if warmup < 0:
        raise ValueError(f"profile() needs warmup >= 0, not {warmup}")
    wanted = None if device is None else str(device)
    with tracing.driving_steps(note_reads=True) as mark_step:
        recording = Recording(None if memory is None else units.parse_size(str(memory)))
        try:
            for call in range(warmup + 1):
                if call:
                    mark_step()
                    recording.begin_step(compare=call == warmup)
                step()
            mark_step()
        except BaseException as error:
            if not errors.is_out_of_memory(error):
                extension().stop_log()
                raise
            return recording.finish(wanted, error, is_whole_run=False)
        return recording.finish(wanted, None, is_whole_run=False)


class ScriptProfiler:
    """Profiles a program's whole run, or one chosen step of it."""

    def __init__(
        self, chosen: int | None, show: Callable[[Profile], None], memory: int | None
    ) -> None:
        self._chosen, self._show, self._pid = chosen, show, os.getpid()
        self._steps = 0
        self._failure: Exception | None = None
        tracing.start(deep=True)
        extension().sample_reads(tracing.ALL_OPS)
        tracing.set_step_listener(self._on_step)
        self._recording: Recording | None = Recording(memory)

    def _on_step(self, step: int) -> None:
        self._steps, recording = step, self._recording
        try:
            if recording and step == self._chosen:
                self._end(recording, None)
            elif recording and self._chosen:
                recording.begin_step(compare=step == self._chosen - 1)
            elif recording:
                recording.look(None)
        except Exception as error:  # kept for the end, so that the program is not disturbed
            if errors.is_from_signal_handler(error):
                raise
            self._failure = error

    def _end(self, recording: Recording, error: BaseException | None) -> None:
        self._recording = None
        tracing.set_step_listener(None)
        try:
            profile = recording.finish(None, error, is_whole_run=self._chosen is None)
        finally:
            tracing.leave(deep=True)
        self._show(profile)

    def finish(self, error: BaseException | None) -> None:
        if os.getpid() != self._pid:
            return
        if self._failure:
            raise self._failure
        if self._recording and (not self._chosen or errors.is_failure(error) or not self._steps):
            self._end(self._recording, error)
        elif self._recording:
            extension().stop_log()
            raise GraphtraceError(
                f"the program took {self._steps} steps, so there is no step {self._chosen}"
            )
