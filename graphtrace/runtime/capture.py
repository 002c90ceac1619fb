"""Heaps, tags and sites of the running process."""

import os
import sys
import time
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from graphtrace.errors import GraphtraceError
from graphtrace.model import processes
from graphtrace.runtime import cuda, errors
from graphtrace.runtime.native.loader import extension
from graphtrace.snapshots import decode
from graphtrace.snapshots.heap import Heap
from graphtrace.snapshots.schema import Kind
from graphtrace.snapshots.sites import Sites, Tag
from graphtrace.snapshots.wire import Message
from graphtrace.source.texts import Texts

if TYPE_CHECKING:
    import torch

LONGEST_WAIT_SECONDS = 60


def capture(
    subject: object = None, error: BaseException | None = None, with_host: bool = True
) -> Heap:
    """Keeps `subject` even if it leads to no tensor. `error`'s frames count as running."""
    native, deadline = extension(), time.monotonic() + LONGEST_WAIT_SECONDS
    # By id(), since an argument on the value stack would count as a reference from native code.
    subject_id = 0 if subject is None else id(subject)
    while not (
        content := native.capture(
            cuda.can_list_blocks(), subject_id, errors.frames_of(error), with_host
        )
    ):
        if time.monotonic() > deadline:
            raise GraphtraceError(
                f"another thread has kept changing the heap for {LONGEST_WAIT_SECONDS} seconds: "
                "take the snapshot on that thread, or when it is idle"
            )
    stat = processes.stat(os.getpid())
    notes = [note] if (note := cuda.note()) else []
    return decode.read_heap(Message.of(content), Texts(stat.started if stat else 0), notes)


@dataclass
class _KnownModules:
    newest_site: int = 0  # when the heap was last searched for them
    paths: decode.ModulePaths = field(default_factory=dict)


_modules = _KnownModules()


def sites_of(message: Message) -> Sites:
    serials = message.column("sites.serial")[message.column("sites.module_address") != 0]
    if serials.max(initial=0) > _modules.newest_site:
        found = Message.of(extension().module_paths())
        _modules.newest_site = found.number("newest_site")
        _modules.paths = decode.read_module_paths(found)
    return decode.read_sites(message, decode.Names(_modules.paths))


def tag(tensor: "torch.Tensor") -> Tag | None:
    """The tag of the tensor's memory, or None if that was not allocated while tracing."""
    if not (content := extension().tag(tensor)):
        return None
    message = Message.of(content)
    return sites_of(message).tag(*map(message.number, ("site", "step", "node")))


def live_bytes_by_phase() -> dict[str, dict[str, int]]:
    return decode.read_sites(Message.of(extension().live_sites())).by_device_and_phase()


def vertex_of(heap: Heap, subject: object) -> int | None:
    """Addresses are reused, so the type must match too, and a tensor's memory."""
    name = vars(type)["__name__"].__get__(type(subject))
    is_tensor = issubclass(type(subject), sys.modules["torch"].Tensor)
    for vertex in np.flatnonzero(heap.vertices.address == id(subject)).tolist():
        if heap.vertices.kind[vertex] == Kind.TENSOR and is_tensor:
            buffer = heap.tensors.buffer[heap.row[vertex]]
            if buffer >= 0 and (address := extension().data_address(subject)):
                offset = address - heap.buffers.address[heap.row[buffer]]
                if not 0 <= offset <= heap.size[buffer]:
                    return None
        if heap.type_of(vertex) == name.rpartition(".")[2]:
            return int(vertex)
    return None
