"""find_leaks: runs a step many times, and reports what grows."""

import asyncio
import contextlib
import inspect
from collections.abc import Awaitable, Callable, Generator, Iterable

from graphtrace.explain.diagnosis import Diagnosis
from graphtrace.growth.history import History
from graphtrace.growth.ignore import Ignore
from graphtrace.growth.suspect import Look
from graphtrace.model import units
from graphtrace.model.evidence import Setting
from graphtrace.model.settings import ignore_rules
from graphtrace.peak.breakdown import by_category
from graphtrace.reports.report import Report
from graphtrace.runtime import tracing
from graphtrace.runtime.capture import capture


class NeedsAwait(TypeError):
    """find_leaks() cannot run an async step while an event loop is running."""


class _Trial:
    """Iterate over turns(), and run the step once in each."""

    def __init__(self, step: object, warmup: int, steps: int, ignore: Iterable[str]) -> None:
        if not callable(step):
            raise TypeError(
                f"find_leaks() takes a function that runs one step, not {type(step).__name__}"
            )
        if warmup < 0 or steps < 2:
            raise ValueError(
                f"find_leaks() needs warmup >= 0 and steps >= 2, not {warmup} and {steps}"
            )
        self._warmup, self._steps = warmup, steps
        self._history = History(Ignore(ignore_rules(ignore)))
        self.report = Report()

    def turns(self) -> Generator[None, None, None]:
        history, half = self._history, self._steps // 2
        with tracing.driving_steps(note_reads=True) as mark_step:
            for part, count in enumerate((self._warmup, half, self._steps - half)):
                for _ in range(count):
                    yield
                    mark_step()
                now = Diagnosis(capture())
                if part < 2:
                    history.remember(now.ledger)
        history.observe(now, Look(Setting.REPEATED, is_last=True))
        self.report = Report.of(history.report(now), units.counted(self._steps, "step"))
        self.report.by_category = by_category(now)


def find_leaks(
    step: Callable[[], object], warmup: int = 8, steps: int = 16, ignore: Iterable[str] = ()
) -> Report:
    """Calls `step` warmup + steps times, and judges what grew through the last `steps`.

    An async step runs on an event loop of its own. Inside a loop, await find_leaks_async().
    """
    trial = _Trial(step, warmup, steps, ignore)
    with contextlib.closing(trial.turns()) as turns, contextlib.closing(asyncio.Runner()) as runner:
        for _ in turns:
            _finish(step(), runner)
    return trial.report


async def find_leaks_async(
    step: Callable[[], object], warmup: int = 8, steps: int = 16, ignore: Iterable[str] = ()
) -> Report:
    """As find_leaks(), awaiting each step on the running event loop."""
    trial = _Trial(step, warmup, steps, ignore)
    with contextlib.closing(trial.turns()) as turns:
        for _ in turns:
            await _awaited(step())
    return trial.report


async def _awaited(result: object) -> None:
    if isinstance(result, Awaitable):
        await result


def _finish(result: object, runner: asyncio.Runner) -> None:
    if inspect.isgenerator(result) or inspect.isasyncgen(result):
        raise TypeError(
            "find_leaks() takes a function that runs one step, not a generator function"
        )
    if not isinstance(result, Awaitable):
        return
    if asyncio._get_running_loop() is not None:
        getattr(result, "close", bool)()
        raise NeedsAwait(
            "this step is async, and an event loop is running: await find_leaks_async()"
        )
    runner.run(_awaited(result))
