"""Takes a Heap from the running process."""

import collections
import functools
import gc
import os
import queue
import sys
import time
import traceback
import types
from typing import Any

import numpy as np
import torch

from graphtrace.runtime import cuda, module_names
from graphtrace.runtime.columns import read_sites
from graphtrace.runtime.native.loader import extension
from graphtrace.snapshots.heap import Heap, Moment
from graphtrace.snapshots.schema import (
    Array,
    Author,
    Buffers,
    Edges,
    Kind,
    Nodes,
    Tensors,
    Vertices,
)
from graphtrace.source.sources import Sources

_Profiler = torch.autograd.profiler.profile
_INSPECTED = (
    torch.nn.Module,
    collections.deque,
    functools._lru_cache_wrapper,
    queue.Queue,
    _Profiler,
)


def capture(subject: object = None, error: BaseException | None = None) -> Heap:
    """Keeps `subject` even if it leads to no tensor. `error`'s frames count as running."""
    native = extension()
    # By id(), since an argument on the value stack would count as a reference from native code.
    subject_id = 0 if subject is None else id(subject)
    columns = native.capture(cuda.can_list_blocks(), subject_id, _frames_of(error))
    step, _, clock, last_backward = native.counters()
    moment = Moment(
        time.time(), step or None, clock, last_backward, gc.isenabled(), columns["settled"]
    )
    moment.timeline = [list(point) for point in native.timeline()]
    moment.files = _user_modules()
    if note := cuda.note():
        moment.notes.append(note)
    if not moment.settled:
        moment.notes.append(
            "another thread kept running during the capture: bytes are lower bounds"
        )

    bounds = _inspect(moment)
    sites = read_sites(columns, name_modules=False)  # _inspect() has just scanned them
    vertices = columns["vertices"]
    return Heap(
        sites.strings,
        Vertices(**vertices, bound=_bounds_column(vertices, bounds)),
        Edges(**columns["edges"]),
        Tensors(**columns["tensors"]),
        Nodes(**columns["nodes"]),
        Buffers(**columns["buffers"]),
        sites.frames,
        sites.rows,
        moment,
        Sources(readable=True),
    )


def _frames_of(error: BaseException | None) -> list[types.FrameType]:
    return [frame for each in causes(error) for frame, _ in traceback.walk_tb(each.__traceback__)]


def causes(error: BaseException | None) -> list[BaseException]:
    found: dict[int, BaseException] = {}
    while error is not None and id(error) not in found:
        found[id(error)] = error
        error = error.__context__ if error.__cause__ is None else error.__cause__
    return list(found.values())


def vertex_of(heap: Heap, subject: object) -> int | None:
    """Addresses are reused, so the type must match too, and a tensor's memory."""
    name = vars(type)["__name__"].__get__(type(subject))
    for vertex in np.flatnonzero(heap.vertices.address == id(subject)).tolist():
        if heap.vertices.kind[vertex] == Kind.TENSOR and issubclass(type(subject), torch.Tensor):
            buffer = heap.tensors.buffer[heap.row[vertex]]
            offset = (
                extension().data_address(subject) - heap.buffers.address[heap.row[buffer]]
                if buffer >= 0
                else 0
            )
            if buffer >= 0 and not 0 <= offset <= heap.size[buffer]:
                return None
        if heap.type_of(vertex) == name.rpartition(".")[2]:
            return int(vertex)
    return None


def _inspect(moment: Moment) -> dict[int, int]:
    """Reads what the walk cannot, and returns the containers' bounds by address.

    It goes through base classes' descriptors, and never through isinstance(), which asks an object
    for its __class__: no code of the user's may run.
    """
    modules, bounds = [], {}
    for each in extension().live_instances(_INSPECTED):
        kind, bound = type(each), None
        if issubclass(kind, torch.nn.Module):
            modules.append(each)
        elif issubclass(kind, collections.deque):
            bound = vars(collections.deque)["maxlen"].__get__(each)
        elif issubclass(kind, queue.Queue):
            fields = _fields(queue.Queue, each)
            each, bound = fields.get("queue"), fields.get("maxsize")
        elif issubclass(kind, _Profiler):
            fields = _fields(_Profiler, each)
            running = fields.get("entered") is True and fields.get("kineto_results") is None
            moment.profiler_records_shapes |= running and fields.get("record_shapes") is True
        else:
            bound = functools._lru_cache_wrapper.cache_info(each).maxsize
        if type(bound) is int and bound > 0:
            bounds[id(each)] = min(bound, 2**62)
    module_names.remember(modules)
    return bounds


def _fields(base: type, instance: object) -> dict[str, Any]:
    fields: dict[str, Any] = vars(base)["__dict__"].__get__(instance)
    return fields


def _bounds_column(vertices: dict[str, Array], values: dict[int, int]) -> Array:
    addresses, rows = vertices["address"], np.flatnonzero(vertices["kind"] == Kind.OBJECT)
    column = np.zeros(len(addresses), np.int64)
    rows = rows[np.isin(addresses[rows], list(values), kind="sort")]
    column[rows] = [values[address] for address in addresses[rows].tolist()]
    return column


def _user_modules() -> dict[str, str]:
    files = {}
    for name, module in list(sys.modules.items()):
        if issubclass(type(module), types.ModuleType):
            file = _fields(types.ModuleType, module).get("__file__")
            if type(file) is str and _is_users(file):
                files[os.path.basename(file)[:-3] if name.endswith("main__") else name] = file
    return files


@functools.lru_cache(maxsize=1 << 15)
def _is_users(file: str) -> bool:
    is_source = file.endswith(".py") and os.path.isabs(file)
    return is_source and extension().author_of(file.encode(errors="surrogatepass")) == Author.USER
