"""What every interface hands back, as plain data. docs/reading-a-report.md describes the fields."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Generic, NamedTuple, TypeVar

from graphtrace.model.finding import FindingRecord
from graphtrace.model.host import Host
from graphtrace.model.peak import Part, Peak, Remedy, Tensors
from graphtrace.model.places import LineTotal, ModuleTotal, Place
from graphtrace.model.records import Row
from graphtrace.model.series import Point

AnyFinding = TypeVar("AnyFinding", bound=FindingRecord)


class Sample(NamedTuple):
    """Live bytes, and the least and the most since the sample before."""

    time: float
    step: int
    live: int
    floor: int
    peak: int


class Shortage(StrEnum):
    LEAK = "leak"
    GROWTH = "growth"
    LEFTOVER = "leftover"
    MODEL = "model"
    STEP = "step"
    FRAGMENTATION = "fragmentation"
    OUTSIDE = "outside"


@dataclass(eq=False)
class Card(Row):
    """How a device's memory was split. `limit` is what torch may reserve."""

    total: int
    limit: int
    live: int
    cached: int
    fragmented: int  # free, in segments that are partly in use
    graph_pools: int  # likewise, in private pools
    outside: int
    free: int


@dataclass(eq=False)
class Deletion(Place):
    is_after: bool
    statement: str


@dataclass(eq=False)
class ShapeChange(Row):
    path: str
    before: list[int]
    now: list[int]


@dataclass(eq=False)
class OutOfMemory(Row):
    device: str
    requested: int
    live: int
    unused: int  # reserved by the CUDA allocator, but free
    verdict: Shortage
    failed_at: Place | None
    lines: list[LineTotal]
    paths: list[str] = field(default_factory=list)
    rank: int | None = None
    process: str | None = None
    library: Place | None = None
    step: int = 0
    card: Card | None = None
    parts: list[Part] = field(default_factory=list)
    lacking: int = 0  # at least
    blamed_bytes: int = 0
    deletions: list[Deletion] = field(default_factory=list)
    settings: list[str] = field(default_factory=list)  # a trainer's
    largest: list[Tensors] = field(default_factory=list)
    earlier_peak: int = 0
    shape_changes: list[ShapeChange] = field(default_factory=list)
    remedies: list[Remedy] = field(default_factory=list)  # with what each needs at this line
    fit_command: str = ""
    expandable_would_help: bool | None = None  # None where that was not asked


@dataclass(eq=False)
class Caught(Row):
    """Out-of-memory errors that did not end the job."""

    count: int
    largest: OutOfMemory | None


@dataclass(eq=False)
class Process(Row):
    rank: int
    host: str
    pid: int
    step: int
    finished: bool
    timeline: list[Sample]
    live_bytes: dict[str, int]
    leaks: int
    name: str = ""
    captures: int = 0
    seconds_paused: float = 0.0
    longest_pause: float = 0.0


@dataclass(repr=False)
class Summary:
    """A report, less its findings."""

    more_holders: int = 0
    ignored: int = 0
    measured: str | None = None  # over what growth was looked for; None for one snapshot
    live_bytes: dict[str, int] = field(default_factory=dict)
    by_line: list[LineTotal] = field(default_factory=list)
    by_module: list[ModuleTotal] = field(default_factory=list)
    by_category: list[Part] = field(default_factory=list)
    timeline: list[Sample] = field(default_factory=list)
    reserved: list[Point] = field(default_factory=list)  # by CUDA's allocator
    limit: int = 0  # on that
    notes: list[str] = field(default_factory=list)
    unwatched: list[str] = field(default_factory=list)
    peak: Peak | None = None
    host: Host | None = None
    out_of_memory: OutOfMemory | None = None
    caught: Caught | None = None
    processes: list[Process] = field(default_factory=list)


@dataclass(repr=False)
class ReportRecord(Summary, Generic[AnyFinding]):
    leaks: list[AnyFinding] = field(default_factory=list)
    growing: list[AnyFinding] = field(default_factory=list)
    holders: list[AnyFinding] = field(default_factory=list)
