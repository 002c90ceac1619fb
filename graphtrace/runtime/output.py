"""Lines for standard error that can never harm the job."""

import contextlib
import os
import sys
from collections.abc import Callable

# Under `graphtrace run`, the supervisor prints for the job.
forward: Callable[[str], object] | None = None


def write(text: str) -> None:
    """Past Python's buffer, where a line that failed would make the interpreter exit with 120."""
    stream = sys.stderr
    with contextlib.suppress(OSError, ValueError, AttributeError):
        try:
            is_original = stream.fileno() == 2
        except OSError:  # a StringIO, say
            is_original = False
        if is_original and not hasattr(stream, "pub_thread"):  # a notebook's has its kernel's file
            os.write(2, text.encode(errors="backslashreplace"))
        else:
            stream.write(text)


def say(message: str) -> None:
    forward(message) if forward else write(f"graphtrace: {message}\n")


def show_progress(message: str) -> None:
    """One line, which the next message replaces. A log has no use for that, and gets nothing."""
    if os.isatty(2):
        write(f"graphtrace: {message}\x1b[K\r")


def end_progress() -> None:
    if os.isatty(2):
        write("\x1b[K")
