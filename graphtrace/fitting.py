"""fit: the largest n at which a function's step fits in memory."""

import gc
import sys
import traceback
from collections.abc import Callable, Sequence

from graphtrace.errors import TrialFailed
from graphtrace.model import units
from graphtrace.reports.fit import Fit
from graphtrace.runtime import errors, tracing
from graphtrace.runtime.trial import Trial
from graphtrace.scaling.search import Search
from graphtrace.scaling.trace import End, Run

CALLS = 3


def fit(
    step: Callable[[int], object], memory: int | str | None = None, sizes: Sequence[int] = ()
) -> Fit:
    """Calls `step(n)` a few times at a few n, and predicts the largest n that fits in `memory`.

    `memory` is bytes, or text such as "24GiB". It defaults to what is free on the device. The calls
    are real, so a step that trains changes its model.
    """
    if not callable(step):
        raise TypeError(
            f"fit() takes a function of n that runs one step, not {type(step).__name__}"
        )
    limit = None if memory is None else units.parse_size(str(memory))
    with tracing.driving_steps() as mark_step:
        try:
            search = Search(lambda n: _run(step, n, mark_step), limit, sizes)
            return Fit(**vars(search.result()))
        finally:
            _release()


def _run(step: Callable[[int], object], n: int, mark_step: Callable[[], object]) -> Run:
    """The first call makes state, and replaces what another n has left."""
    trial, end = None, End.FINISHED
    try:
        _release()
        step(n)
        trial = Trial(has_blocks=True)
        for _ in range(CALLS):
            step(n)
            mark_step()
    except Exception as error:
        if not errors.is_out_of_memory(error):
            raise TrialFailed(n, "".join(traceback.format_exception_only(error))) from error
        end = End.OUT_OF_MEMORY
    finally:
        run = (trial or Trial(has_blocks=True)).finish(end)
    return run


def _release() -> None:
    gc.collect()
    sys.modules["torch"].cuda.empty_cache()
