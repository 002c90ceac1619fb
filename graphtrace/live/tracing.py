"""Turns tracing on and off, and counts steps."""

import atexit
import contextlib
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from graphtrace.live import cuda
from graphtrace.live.columns import read_sites
from graphtrace.native.loader import extension
from graphtrace.snapshots.sites import Tag

# An optimizer that others have outpaced by this many steps has been retired.
STEPS_TO_TAKE_OVER = 64


class _State:
    lock = threading.RLock()
    depths: list[bool] = []  # one entry for each start() that has had no stop()
    optimizer_hook: Any = None
    optimizer: Callable[[], object] = staticmethod(lambda: None)
    steps_by_others = 0
    marked_by_hand = False
    drivers = 0  # find_leaks and profile calls in progress, whose own steps are the only ones
    on_step: Callable[[int, int], None] | None = None


def start(deep: bool = False) -> None:
    """Starts tagging allocations, on every thread and device. Calls nest."""
    native = extension()
    with _State.lock:
        if not _State.depths:
            if not native.install():
                print(
                    "graphtrace: this torch build hides its autograd nodes' lines", file=sys.stderr
                )
            _State.optimizer, _State.marked_by_hand = (lambda: None), False
            _State.optimizer_hook = register_optimizer_step_post_hook(_after_optimizer_step)
            native.start()
            cuda.follow()
        _State.depths.append(deep)
        native.set_deep(any(_State.depths))


def stop() -> None:
    """Undoes the latest start(). Live allocations keep their tags."""
    if _State.depths:
        leave(_State.depths[-1])


def leave(deep: bool) -> None:
    """Undoes the latest start() of this depth: other threads may have started since."""
    with _State.lock:
        if deep not in _State.depths:
            return
        del _State.depths[-1 - _State.depths[::-1].index(deep)]
        extension().set_deep(any(_State.depths))
        if not _State.depths:
            extension().stop()
            _State.optimizer_hook.remove()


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
    if torch.compiler.is_compiling():
        _step_outside_dynamo()
    elif _State.depths and not _State.drivers:
        _State.marked_by_hand = True
        _advance()


def tag(tensor: torch.Tensor) -> Tag | None:
    """The tag of the tensor's memory, or None if that was not allocated while tracing."""
    found = extension().tag(tensor)
    return found and read_sites(found[0]).tag(*found[1:])


@contextlib.contextmanager
def driving_steps() -> Iterator[Callable[[], object]]:
    """Traces deeply, and yields the only function that marks a step meanwhile."""
    with trace(deep=True):
        _State.drivers += 1
        try:
            yield extension().step
        finally:
            _State.drivers -= 1


def is_driven() -> bool:
    return _State.drivers > 0


def set_step_listener(listener: Callable[[int, int], None] | None) -> None:
    """`listener(step, floor)` runs on the stepping thread after each step."""
    _State.on_step = listener


def _advance() -> None:
    number, floor = extension().step()
    if _State.on_step:
        _State.on_step(number, floor)


def _after_optimizer_step(optimizer: object, args: object, kwargs: object) -> None:
    if torch.compiler.is_compiling():
        return _after_optimizer_step_outside_dynamo(optimizer, None, None)
    if _State.marked_by_hand or _State.drivers:
        return
    first = _State.optimizer()
    if first is not optimizer:
        _State.steps_by_others += 1
        if first is not None and _State.steps_by_others < STEPS_TO_TAKE_OVER:
            return
        _State.optimizer = weakref.ref(optimizer)
    _State.steps_by_others = 0
    _advance()


_step_outside_dynamo = torch._disable_dynamo(step)
_after_optimizer_step_outside_dynamo: Callable[..., None] = torch._disable_dynamo(
    _after_optimizer_step
)


@atexit.register
def _stop_before_shutdown() -> None:
    """Daemon threads go on allocating while the interpreter frees their frames."""
    while _State.depths:
        stop()
