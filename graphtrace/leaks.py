"""find_leaks: runs a step many times, and reports what grows."""

from collections.abc import Callable

from graphtrace.explain.diagnosis import Diagnosis
from graphtrace.model import units
from graphtrace.reports.report import Report
from graphtrace.runtime import tracing
from graphtrace.runtime.capture import capture


def find_leaks(step: Callable[[], object], warmup: int = 8, steps: int = 16) -> Report:
    """Calls `step` warmup + steps times. A leak grows through both halves of the last `steps`."""
    if not callable(step):
        raise TypeError(
            f"find_leaks() takes a function that runs one step, not {type(step).__name__}"
        )
    if warmup < 0 or steps < 2:
        raise ValueError(f"find_leaks() needs warmup >= 0 and steps >= 2, not {warmup} and {steps}")
    with tracing.driving_steps() as mark_step:

        def diagnose_after(count: int) -> Diagnosis:
            for _ in range(count):
                step()
                mark_step()
            return Diagnosis(capture())

        earlier = [diagnose_after(count).ledger for count in (warmup, steps // 2)]
        last = diagnose_after(steps - steps // 2)
    leaks = [each.finding() for each in last.grown(earlier) if each.is_leak()]
    return Report.of(last, leaks, units.counted(steps, "step"))
