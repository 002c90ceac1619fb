"""Explains an out-of-memory error inside the process that has caught it."""

from graphtrace.explain.diagnosis import Diagnosis
from graphtrace.model.messages import Ending
from graphtrace.model.report import OutOfMemory
from graphtrace.runtime import errors
from graphtrace.runtime.native.loader import extension
from graphtrace.shortage import inquiry
from graphtrace.snapshots.facts import read_facts
from graphtrace.snapshots.wire import Message


def shortage_of(
    error: BaseException | None, now: Diagnosis, past: inquiry.Past | None = None
) -> OutOfMemory | None:
    """`now` must have the error's frames. None for any other error."""
    ending, device = errors.ending_of(error)
    if ending != Ending.OUT_OF_MEMORY:
        return None
    facts = read_facts(Message.of(extension().describe_failure(device, errors.frames_of(error))))
    return inquiry.explain(now, facts, past or inquiry.Past())
