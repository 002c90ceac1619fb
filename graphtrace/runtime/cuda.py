"""Follows CUDA's caching allocator without ever initialising CUDA."""

import os

from graphtrace.runtime.native.loader import extension
from graphtrace.runtime.output import say

_missing: str | None = None
_attach_is_queued = False


def follow() -> None:
    """Attaching before CUDA is initialised does nothing, so have torch call back when it is."""
    import torch

    global _attach_is_queued
    if torch.cuda.is_initialized():
        _attach()
    elif torch.version.cuda and not _attach_is_queued:
        _attach_is_queued = True
        torch.cuda._lazy_call(_attach)


def _attach() -> None:
    try:
        if _has_hooks():
            extension().attach_to_cuda()
    except (RuntimeError, TypeError) as error:  # it would surface in the user's first CUDA call
        _set_missing(f"an internal error, {error!r}")


def can_list_blocks() -> bool:
    import torch

    return torch.cuda.is_initialized() and _has_hooks()


def _has_hooks() -> bool:
    if _missing is None:
        _set_missing(_why_no_hooks())
    return not _missing


def _set_missing(why: str) -> None:
    global _missing
    _missing = why
    if text := note():
        extension().set_cuda_note(text)
        say(text)


def _why_no_hooks() -> str:
    import torch

    if (backend := torch.cuda.get_allocator_backend()) != "native":
        return f"the {backend} allocator has no trace hooks"
    is_caching = getattr(torch._C, "_cuda_cudaCachingAllocator_is_enabled", None)  # not in 2.11
    if os.environ.get("PYTORCH_NO_CUDA_MEMORY_CACHING") == "1" or (is_caching and not is_caching()):
        return "CUDA memory caching is off, so the allocator reports nothing"
    try:
        extension().check_cuda()
    except RuntimeError as error:
        return str(error).splitlines()[0]
    return ""


def note() -> str | None:
    return (
        f"CUDA holders are found, but not the lines that allocated: {_missing}"
        if _missing
        else None
    )
