"""What an exception of the job's says about how it is ending."""

import signal
import sys
import traceback
import types

from graphtrace.model.messages import Ending

CPU = -1
SHARED_MEMORY_ERRORS = ("out of shared memory", "allocate shared memory", "to file </torch_")


def causes(error: BaseException | None) -> list[BaseException]:
    found: dict[int, BaseException] = {}
    while error is not None and id(error) not in found:
        found[id(error)] = error
        error = error.__context__ if error.__cause__ is None else error.__cause__
    return list(found.values())


def frames_of(error: BaseException | None) -> list[types.FrameType]:
    """Innermost first, starting with those of the first cause."""
    return [f for each in causes(error) for f, _ in traceback.walk_tb(each.__traceback__)][::-1]


def ending_of(error: BaseException | None) -> tuple[Ending, int]:
    """And the device that had no memory left."""
    torch = sys.modules["torch"]
    for each in causes(error):
        message = each.args[0] if isinstance(each, RuntimeError) and each.args else ""
        message = message if isinstance(message, str) else ""
        if any(words in message for words in SHARED_MEMORY_ERRORS):
            return Ending.NO_SHARED_MEMORY, CPU
        on_cuda = isinstance(each, torch.OutOfMemoryError) or "out of memory" in message
        if on_cuda and torch.cuda.is_initialized():
            return Ending.OUT_OF_MEMORY, torch.cuda.current_device()
        if on_cuda or isinstance(each, MemoryError) or "can't allocate memory" in message:
            return Ending.OUT_OF_MEMORY, CPU
    return (Ending.NO_ERROR if error is None else Ending.OTHER_ERROR), CPU


def is_out_of_memory(error: BaseException | None) -> bool:
    return ending_of(error)[0] == Ending.OUT_OF_MEMORY


def is_failure(error: BaseException | None) -> bool:
    return error is not None and not (isinstance(error, SystemExit) and error.code in (None, 0))


def is_from_signal_handler(error: BaseException) -> bool:
    """Such an error may surface in our code, and is the job's all the same."""
    handlers = (signal.getsignal(number) for number in signal.valid_signals())
    codes = {getattr(getattr(each, "func", each), "__code__", None) for each in handlers}
    return any(frame.f_code in codes for frame, _ in traceback.walk_tb(error.__traceback__))
