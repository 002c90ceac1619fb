"""All that the judge knows of one holder."""

from dataclasses import dataclass
from enum import Enum, auto

LARGE_BYTES, LARGE_SHARE_OF_DEVICE = 64 << 20, 0.05


class Keeper(Enum):
    PROGRAM = auto()
    FORWARD_PASS = auto()  # a local of a module's running method
    LIBRARY_CALL = auto()  # a local of a library's running function
    SCRATCH = auto()  # torch's workspaces, and blocks that wait for a stream
    GARBAGE = auto()  # the collector will free it
    UNREACHABLE = auto()  # no name leads to it, and the collector will not free it
    MADE_IN_ADVANCE = auto()  # a buffer whose pages become resident as they are written
    MAPPED_FILE = auto()
    NATIVE = auto()  # host memory that no object explains
    NATIVE_CACHE = auto()  # likewise, where one of torch's caches may


class Fate(Enum):
    ALIVE = auto()
    LAST_SEEN = auto()  # this is how the job, or the function that had it, ended
    GONE = auto()  # emptied or dropped, while the job went on


class Setting(Enum):
    WATCHED = auto()  # a whole program, most of whose loops are not leaks
    REPEATED = auto()  # find_leaks and profile: the caller says that each step is like the last
    COMPARED = auto()  # diff: two snapshots, with no word of what lay between


@dataclass(frozen=True)
class Reading:
    """The holder at one capture. `cost` counts allocator blocks and objects, as well as bytes."""

    time: float
    step: int
    bytes: int
    cost: int
    nodes: int = 0
    items: int = 1


@dataclass(frozen=True)
class Births:
    """When the things that it now holds were made."""

    passes: int  # separate additions
    steps: int = 1  # that saw an addition
    step_span: int = 1  # from the first of those to the last, both included
    longest_step_gap: int = 0
    idle_steps: int = 0  # since the last addition
    passes_in_last_step: int = 0
    # On the allocation clock, as shares of the span from the first addition to the last.
    longest_gap: float = 0.0
    idle: float = 0.0


@dataclass(frozen=True)
class Graphs:
    births: Births
    backward_passes: int = 0  # that came between its additions
    has_run: bool = False  # backward has been through most of it
    ran_later: bool = False  # backward went through it after the last reading
    lines_have_run: bool = False  # backward has been through other graphs from the same lines
    is_recurrent: bool = False  # each pass is computed from the one before


@dataclass(frozen=True)
class Data:
    births: Births
    is_views: bool = False  # of buffers that are mostly not in use
    is_read_again: bool = False
    is_joined: bool = False  # into one result, now or further down the source
    may_be_used: bool = False  # the source can look it up, join it or reset it


@dataclass(frozen=True)
class Evidence:
    readings: tuple[Reading, ...]  # at each capture that had it, oldest first
    graphs: Graphs | None = None
    data: Data | None = None
    keeper: Keeper = Keeper.PROGRAM
    fate: Fate = Fate.ALIVE
    setting: Setting = Setting.WATCHED
    bound: int | None = None  # a container's own
    is_bounded_in_source: bool = False
    is_added_to_in_source: bool = False
    has_dropped_items: bool = False  # what an earlier capture saw in it has gone
    device_bytes: int | None = None

    @property
    def is_large(self) -> bool:
        share = LARGE_SHARE_OF_DEVICE * self.device_bytes if self.device_bytes else LARGE_BYTES
        return self.readings[-1].cost >= min(LARGE_BYTES, share)
