"""Host memory, as plain data. docs/host-memory.md describes the fields."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple

from graphtrace.model.records import Row
from graphtrace.model.series import Point

HOST = "host"  # stands where a device does, for memory that is no tensor's


class Cause(StrEnum):
    TENSORS = "tensors"
    ARRAYS = "arrays"
    OBJECTS = "objects"
    FIGURES = "figures"
    MAPPED_FILES = "mapped_files"
    COPY_ON_WRITE = "copy_on_write"
    SHARED = "shared"
    PINNED = "pinned"
    FREED = "freed"
    NATIVE = "native"
    LIBRARIES = "libraries"
    UNEXAMINED = "unexamined"


class Cache(StrEnum):
    """torch's own, in native memory."""

    ONEDNN = "onednn"
    COMPILED_GRAPHS = "compiled_graphs"


class Resident(NamedTuple):
    anonymous: int = 0
    file: int = 0
    shared: int = 0


@dataclass(frozen=True)
class Figures:
    """One process at one capture."""

    pid: int = 0
    resident: Resident = Resident()
    tensors: int = 0
    untouched: int = 0  # the part of the tensors that is not resident
    tensor_objects: int = 0  # an estimate, with autograd's nodes
    reused: int = 0  # what a step allocates and frees again
    arrays: int = 0
    objects: int = 0
    figures: int = 0
    pinned: int = 0
    freed: int = 0
    mapped: int = 0
    modules: int = 0
    compiled_graphs: int = 0
    has_run_onednn_ops: bool = False


@dataclass(eq=False)
class Share(Row):
    cause: Cause
    bytes: int
    growth: int
    paths: list[str] = field(default_factory=list)


@dataclass(eq=False)
class HostProcess(Row):
    name: str
    pid: int
    bytes: int
    growth: int


@dataclass(eq=False)
class Host(Row):
    """A process tree at its fullest. The causes add up to `bytes`, and so do the processes."""

    time: float
    bytes: int
    growth: int
    causes: list[Share]
    processes: list[HostProcess]
    timeline: list[Point] = field(default_factory=list)
    trimmable: int = 0  # freed, and more than the steps use again
    caches: list[Cache] = field(default_factory=list)
    was_killed: bool = False
    shm_bytes: int = 0  # the size of /dev/shm
    shm_ran_out: bool = False
