"""Turns tracing on and off, and counts steps."""

import atexit
import contextlib
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._compile import _disable_dynamo
from torch.compiler import is_dynamo_compiling
from torch.optim.optimizer import register_optimizer_step_post_hook

from graphtrace.runtime import cuda
from graphtrace.runtime.columns import read_sites
from graphtrace.runtime.native.loader import extension
from graphtrace.snapshots.sites import Tag

# An optimizer that others have outpaced by this many steps has been retired.
STEPS_TO_TAKE_OVER = 64
NEVER = 1 << 62


def _no_optimizer() -> None:
    return None


class _Tracing:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.depths: list[bool] = []  # one entry for each start() that has had no stop()
        self.optimizer_hook: Any = None
        self.optimizer: Callable[[], object] = _no_optimizer  # the one that marks steps, weakly
        self.steps_by_others = 0, 0  # during which step, and how many
        self.marked_by_hand = False
        self.drivers = 0  # find_leaks and profile calls in progress, which mark their own steps
        self.on_step: Callable[[int, int], int] | None = None


_state = _Tracing()


def start(deep: bool = False) -> None:
    """Starts tagging allocations, on every thread and device. Calls nest."""
    native = extension()
    with _state.lock:
        if not _state.depths:
            if not native.install():
                print(
                    "graphtrace: this torch build hides its autograd nodes' lines", file=sys.stderr
                )
            _state.marked_by_hand = False
            _follow(None)
            hook = native.listen_to_steps(_on_step, _on_other_optimizer)
            _state.optimizer_hook = register_optimizer_step_post_hook(hook)
            native.start()
            native.wake()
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
    if is_dynamo_compiling():
        _step_outside_dynamo()
    elif _state.depths and not _state.drivers:
        if not _state.marked_by_hand:
            _state.marked_by_hand = True
            _follow(None)
        extension().step()


def tag(tensor: torch.Tensor) -> Tag | None:
    """The tag of the tensor's memory, or None if that was not allocated while tracing."""
    found = extension().tag(tensor)
    return found and read_sites(found[0]).tag(*found[1:])


@contextlib.contextmanager
def driving_steps() -> Iterator[Callable[[], object]]:
    """Traces deeply, and yields the only function that marks a step meanwhile."""
    with trace(deep=True):
        _state.drivers += 1
        _follow(None)
        try:
            yield extension().step_quietly
        finally:
            _state.drivers -= 1


def is_driven() -> bool:
    return _state.drivers > 0


def set_step_listener(listener: Callable[[int, int], int] | None) -> None:
    """`listener(step, floor)` runs on the stepping thread after a step.

    It returns the next step that it must hear of, unless the floor rises before then.
    """
    _state.on_step = listener
    extension().wake()


def _on_step(number: int, floor: int) -> int:
    return _state.on_step(number, floor) if _state.on_step else NEVER


def _follow(optimizer: object) -> None:
    _state.optimizer = _no_optimizer if optimizer is None else weakref.ref(optimizer)
    extension().follow_optimizer(0 if optimizer is None else id(optimizer))


def _on_other_optimizer(optimizer: object) -> None:
    if _state.marked_by_hand or _state.drivers:
        return
    now, (then, count) = extension().counters()[0], _state.steps_by_others
    _state.steps_by_others = now, count + 1 if now == then else 1
    if _state.optimizer() is None or _state.steps_by_others[1] >= STEPS_TO_TAKE_OVER:
        _follow(optimizer)
        extension().step()


_step_outside_dynamo = _disable_dynamo(step)


@atexit.register
def _stop_before_shutdown() -> None:
    """Daemon threads go on allocating while the interpreter frees their frames."""
    while _state.depths:
        stop()
