"""Attaches this process to supervisors, and tells them when it ends."""

import atexit
import contextlib
import functools
import sys
import threading
from collections.abc import Callable

from graphtrace.errors import GraphtraceError
from graphtrace.model.messages import Contact, Letter, Topic
from graphtrace.runtime import contacts, errors, output, tracing
from graphtrace.runtime.native.loader import extension

# Each is given the error that is ending the process, if any.
before_exit: list[Callable[[BaseException | None], None]] = []


def announce() -> None:
    """So that a process which ends while it imports torch does not count as unwatched."""
    with contextlib.suppress(OSError, ValueError, TypeError):
        _tell_inherited(Letter(Topic.IMPORTING_TORCH))


def attach_to_inherited() -> None:
    """Runs at the end of the job's `import torch`, so no fault of ours may leave it."""
    try:
        if inherited := contacts.inherited():
            output.forward = lambda text: _tell_inherited(Letter(Topic.PROGRESS, text))
            for contact in inherited:
                attach(contact)
    except Exception as error:
        if errors.is_from_signal_handler(error):
            raise
        why = str(error) if isinstance(error, GraphtraceError) else f"an internal error, {error!r}"
        with contextlib.suppress(OSError, ValueError, TypeError):
            _tell_inherited(Letter(Topic.CANNOT_WATCH, why))


def attach(contact: Contact) -> None:
    tracing.start()
    extension().attach(contact.address, contact.token, contact.owner)
    _arrange_exit()


def end(address: str, error: BaseException | None) -> None:
    """Takes the last capture for one supervisor, or for all if `address` is empty."""
    extension().end(address, *errors.ending_of(error), errors.frames_of(error))


def _tell_inherited(letter: Letter) -> None:
    for contact in contacts.inherited():
        contacts.send(contact, letter)


@functools.cache
def _arrange_exit() -> None:
    atexit.register(_at_exit)
    # Again once the interpreter starts to shut down, so as to come before the job's own handlers.
    with contextlib.suppress(RuntimeError):
        threading._register_atexit(atexit.register, _at_exit)  # type: ignore[attr-defined]


def _at_exit() -> None:
    error = getattr(sys, "last_value", None)  # of an uncaught error
    try:
        for stop in list(before_exit):
            stop(error)
    finally:
        end("", error)
