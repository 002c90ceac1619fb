"""The tables of a snapshot. The enums mirror csrc/capture/heap.h, and are part of the file format.

Text columns hold indexes into the string table. In a column of rows, -1 stands for none.
"""

from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import numpy.typing as npt

Array = npt.NDArray[Any]

PHASES = ("forward", "backward", "optimizer")
SEQUENCE_BITS = 44  # a node key is thread << SEQUENCE_BITS | sequence number; 0 for no node


class Kind(IntEnum):
    OBJECT = 0
    NAMESPACE = 1  # a module's globals
    FRAME = 2  # a running one
    CELL = 3
    TENSOR = 4
    NODE = 5
    STORAGE = 6
    ARRAY = 7
    BLOCK = 8  # memory that no one storage owns
    SCRIPT_VALUE = 9
    BACKWARD_QUEUE = 10


class Flag(IntEnum):
    ROOT = 1
    FROZEN = 2
    MODULE = 4
    PARAMETER = 8
    OPTIMIZER = 16
    RESETTABLE = 32  # its class has a reset() method
    MAPPING = 64
    THREAD_LOCAL = 128


class Sight(IntEnum):
    """Whether Python's collector sees an edge."""

    SEEN = 0
    HIDDEN = 1
    SEEN_IF_SOLE_OWNER = 2  # if no other native edge reaches the target
    SEEN_IF_SOURCE_UNOWNED = 3  # if no native edge reaches the source


class Event(IntEnum):
    """The events that profile() logs (csrc/trace/event_log.h)."""

    ALLOCATED = 0
    FREED = 1
    SAVED = 2
    RAN = 3
    GRADIENT = 4
    ONLY_SAVED = 5  # nothing but saved variables refers to the block any more
    GRADIENT_READ = 6
    STEP = 7
    PRINTED = 8  # a tensor
    RUNNING = 9  # a node starts, as RAN is its end
    OP = 10  # an outermost one starts, outside backward. `shape` is its name.
    INPUT = 11  # one of that op's tensors


@dataclass
class Vertices:
    kind: Array
    flags: Array
    type: Array
    name: Array  # of a namespace, frame, cell, function or class
    author: Array
    address: Array
    unseen: Array  # references that no edge explains
    bound: Array  # the most items that a container can hold, or 0


@dataclass
class Edges:
    """Owning references, in the order of their sources."""

    source: Array
    target: Array
    link: Array
    label: Array
    sight: Array


@dataclass
class Tensors:
    vertex: Array
    buffer: Array  # the vertex that has its bytes
    shape: Array
    dtype: Array
    used: Array


@dataclass
class Nodes:
    vertex: Array
    key: Array
    site: Array
    step: Array
    clock: Array
    backwards: Array  # how many backward passes came before it
    ran: Array


@dataclass
class Buffers:
    """Real memory. Each buffer belongs to one vertex."""

    vertex: Array
    size: Array
    device: Array
    address: Array
    site: Array
    step: Array
    node: Array
    clock: Array  # how many allocations had been traced before it
    awaiting_stream: Array
    read: Array  # the clock when an op was last seen to read it


@dataclass
class Frames:
    file: Array
    function: Array
    line: Array
    author: Array


@dataclass
class SiteRows:
    first_frame: Array  # innermost first
    depth: Array
    op: Array
    landmark: Array  # the torch mechanism that made the allocation
    module: Array  # its path, or its class if it is the top one
    module_class: Array
    phase: Array
    forward: Array  # in backward, the site that made the running node
    device: Array
    live_bytes: Array
    shrank: Array  # the clock when its live bytes last fell from one step to the next
    backpropagated: Array  # the clock when backward last ran one of its nodes
    serial: Array  # the same in every capture of one process
    used: Array  # the clock when an op other than cat or stack was last seen to read its memory


@dataclass
class HostSizes:
    """For each holder of host memory, with all that is below it. The first five are bytes."""

    objects: Array
    arrays: Array
    figures: Array
    mapped: Array
    shared: Array
    untouched: Array  # of its buffers, and not resident
    held_elsewhere: Array
    count: Array  # of objects
    items: Array  # -1 unless it is a collection
    item_type: Array
    sharer: Array  # another holder of most of its items
    is_dataset: Array


@dataclass
class HostTables:
    """A tree of the few large holders of host memory, apart from the graph of the tensors."""

    vertices: Vertices
    edges: Edges
    sizes: HostSizes
