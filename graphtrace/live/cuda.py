"""Follows CUDA's caching allocator without ever initialising CUDA."""

import sys

import torch

from graphtrace.native.loader import extension

_missing: str | None = None
_attach_is_queued = False


def follow() -> None:
    """Attaching before CUDA is initialised does nothing, so have torch call back when it is."""
    global _attach_is_queued
    if torch.cuda.is_initialized():
        _attach()
    elif torch.version.cuda and not _attach_is_queued:
        _attach_is_queued = True
        torch.cuda._lazy_call(_attach)


def _attach() -> None:
    # An exception from here would surface in the user's first CUDA call.
    if _has_hooks():
        extension().attach_to_cuda()


def can_list_blocks() -> bool:
    return torch.cuda.is_initialized() and _has_hooks()


def _has_hooks() -> bool:
    global _missing
    if _missing is None:
        _missing = _why_no_hooks()
        if _missing:
            print(f"graphtrace: {note()}", file=sys.stderr)
    return not _missing


def _why_no_hooks() -> str:
    if (backend := torch.cuda.get_allocator_backend()) != "native":
        return f"the {backend} allocator has no trace hooks"
    if not torch._C._cuda_cudaCachingAllocator_is_enabled():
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
