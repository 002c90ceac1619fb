"""Turns tracing on and off, and counts steps.

It imports torch late: under `graphtrace run`, the end of that import comes back to this module.
"""

import atexit
import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from graphtrace.runtime import cuda, hooks
from graphtrace.runtime.native.loader import extension
from graphtrace.runtime.output import say

ALL_OPS = 1 << 62


class _Tracing:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.depths: list[bool] = []  # one entry for each start() that has had no stop()
        self.optimizer_hook: Any = None
        self.step: Callable[[], None] = _mark_step  # once started, hidden from Dynamo
        self.marked_by_hand = False
        self.drivers = 0  # find_leaks and profile calls in progress, which mark their own steps


def _mark_step() -> None:
    if _state.depths and not _state.drivers:
        if not _state.marked_by_hand:
            _state.marked_by_hand = True
            extension().count_optimizers(False)
        extension().step()


def _hook_as_dynamo_sees_it(hook: Any, optimizer: object, args: object, kwargs: object) -> None:
    hook.stepped = optimizer


_state = _Tracing()


def start(deep: bool = False) -> None:
    """Starts tagging allocations, on every thread and device. Calls nest."""
    native = extension()
    from torch._compile import _disable_dynamo
    from torch.optim.optimizer import register_optimizer_step_post_hook

    with _state.lock:
        if not _state.depths:
            for note in hooks.install():
                say(note)
            _state.marked_by_hand, _state.step = False, _disable_dynamo(_mark_step)
            hook = native.optimizer_hook(_hook_as_dynamo_sees_it)
            _state.optimizer_hook = register_optimizer_step_post_hook(hook)
            native.count_optimizers(True)
            native.start()
            cuda.follow()
        _state.depths.append(deep)
        native.set_deep(any(_state.depths))


def stop() -> None:
    """Undoes the latest start(). Live allocations keep their tags."""
    if _state.depths:
        leave(_state.depths[-1])


def leave(deep: bool) -> None:
    """Undoes the latest start() of this depth: other threads may have started since."""
    with _state.lock:
        if deep not in _state.depths:
            return
        del _state.depths[-1 - _state.depths[::-1].index(deep)]
        extension().set_deep(any(_state.depths))
        if not _state.depths:
            extension().stop()
            _state.optimizer_hook.remove()


@contextlib.contextmanager
def trace(deep: bool = False) -> Iterator[None]:
    """Traces a block. `deep` keeps whole stacks and names boxed and custom ops, at a cost."""
    start(deep)
    try:
        yield
    finally:
        leave(deep)


def step() -> None:
    """Marks the end of a step. From the first call on, optimizers no longer do."""
    if _state.depths:
        is_compiling = sys.modules["torch"].compiler.is_dynamo_compiling()
        _state.step() if is_compiling else _mark_step()


@contextlib.contextmanager
def driving_steps(note_reads: bool = False) -> Iterator[Callable[[], object]]:
    """Traces deeply, and yields the only function that marks a step meanwhile."""

    def count_drivers(change: int) -> None:
        _state.drivers += change
        extension().count_optimizers(not _state.drivers and not _state.marked_by_hand)
        extension().pause_watching(_state.drivers > 0)
        extension().sample_reads(ALL_OPS if note_reads and change > 0 else 0)

    with trace(deep=True):
        count_drivers(+1)
        try:
            yield extension().step_quietly
        finally:
            count_drivers(-1)


def set_step_listener(listener: Callable[[int], None] | None) -> None:
    """`listener(step)` runs on the stepping thread after each step."""
    from torch._compile import _disable_dynamo

    extension().listen_to_steps(listener and _disable_dynamo(lambda step: listener(step)))


@atexit.register
def _stop_before_shutdown() -> None:
    """Daemon threads go on allocating while the interpreter frees their frames."""
    while _state.depths:
        stop()
