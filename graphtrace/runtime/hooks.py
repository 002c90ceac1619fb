"""Everything that is patched into torch and CPython, and a small call that proves each patch."""

import contextlib
import functools
import sys
from collections.abc import Callable
from dataclasses import dataclass
from enum import IntFlag
from typing import Any

import numpy as np

from graphtrace.errors import BuildError
from graphtrace.runtime.native.loader import extension


class Proof(IntFlag):
    """Mirrors csrc/trace/proofs.h."""

    ALLOCATOR = 1
    DEFAULT_ALLOCATOR = 2
    NODES = 4
    SAVES = 8
    LENDING = 16
    MAPPING = 32
    CAT = 64
    STACK = 128
    BACKWARD_ERRORS = 256
    EXIT = 512
    SIGNAL_ACTIONS = 1024


@dataclass(frozen=True)
class Hook:
    name: str
    proof: Proof
    gives: str
    call: Callable[[Any], object] | None = None  # is given torch


def _one(torch: Any) -> Any:
    return torch.empty(1, device="cpu", dtype=torch.float32)


def _make_node(torch: Any) -> object:
    leaf = _one(torch).requires_grad_()
    return leaf * leaf


def _save(torch: Any) -> object:
    extension().hook_saves()  # late, since only a profile should pay for it
    return _make_node(torch)


ALLOCATOR = Hook("CPU allocator", Proof.ALLOCATOR, "the bytes of CPU tensors", _one)
STORAGES = Hook(
    "default allocator",
    Proof.DEFAULT_ALLOCATOR,
    "the bytes of copied and loaded tensors",
    lambda torch: torch.UntypedStorage(1, device="cpu"),
)
NODES = Hook("autograd nodes", Proof.NODES, "the lines of autograd nodes", _make_node)
SAVES = Hook("saved tensors", Proof.SAVES, "what is saved for backward", _save)
OPTIONAL = (
    NODES,
    Hook(
        "lent memory",
        Proof.LENDING,
        "the lines of tensors made from arrays",
        lambda torch: torch.from_numpy(np.zeros(1)),
    ),
    Hook(
        "mapped memory",
        Proof.MAPPING,
        "the lines of tensors in shared memory",
        lambda torch: torch.UntypedStorage.from_file(sys.executable, False, 1),
    ),
    Hook("cat", Proof.CAT, "which lists are joined", lambda torch: torch.cat([_one(torch)])),
    Hook("stack", Proof.STACK, "which lists are stacked", lambda torch: torch.stack([_one(torch)])),
    Hook("backward errors", Proof.BACKWARD_ERRORS, "the graph that a failed backward leaves"),
)
OF_PYTHON = (
    Hook("os._exit", Proof.EXIT, "the last report of a forked worker"),
    Hook("sigaction", Proof.SIGNAL_ACTIONS, "the last report of a server that is terminated"),
)
ALL = (ALLOCATOR, STORAGES, SAVES, *OPTIONAL, *OF_PYTHON)


@functools.cache
def works(hook: Hook) -> bool:
    """The call is hidden from the program's own modes and hooks."""
    native, torch = extension(), sys.modules["torch"]
    if hook.call and not native.proofs() & hook.proof:
        with (
            contextlib.suppress(RuntimeError, OSError),
            torch._C.DisableTorchFunction(),
            torch._C._DisableTorchDispatch(),
            torch.inference_mode(False),
            torch.enable_grad(),
        ):
            hook.call(torch)
    return bool(native.proofs() & hook.proof)


def require(*hooks: Hook, purpose: str) -> None:
    for hook in hooks:
        if not works(hook):
            raise BuildError(
                f"{purpose} needs {hook.gives}, and the {hook.name} hook does not work on this "
                "build of torch: use a build from PyPI, pytorch.org or conda-forge"
            )


def install() -> list[str]:
    """Returns a note for each hook that tracing has to do without. Safe to repeat."""
    extension().install()
    require(ALLOCATOR, STORAGES, purpose="tracing")
    return [f"this build of torch hides {each.gives}" for each in OPTIONAL if not works(each)]
