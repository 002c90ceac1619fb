"""What a job and its supervisor tell each other. The enums mirror csrc/watch."""

from dataclasses import dataclass, field
from enum import IntEnum, IntFlag, StrEnum

from graphtrace.model.host import Resident
from graphtrace.model.places import Frame

TOKEN_LENGTH = 32
ORDERS = "GRAPHTRACE_ORDERS"  # in a supervisor's environment


class Occasion(IntEnum):
    STATUS = 0
    GROWTH = 1
    FRAME_EXIT = 2
    OUT_OF_MEMORY = 3
    DUMP = 4
    END = 5
    TERMINATED = 6
    HANDED_OVER = 7


class Ending(IntEnum):
    UNKNOWN = 0
    NO_ERROR = 1
    OTHER_ERROR = 2
    OUT_OF_MEMORY = 3
    NO_SHARED_MEMORY = 4


class Wish(IntFlag):
    CAPTURE = 1
    DUMP = 2
    SAMPLE_READS = 4
    LINES = 8


@dataclass(frozen=True)
class Identity:
    variables: dict[str, str] = field(default_factory=dict)  # those that launchers set
    name: str = ""  # multiprocessing's
    rank: int = -1  # in the process group
    world_size: int = 0
    worker: int = -1  # a DataLoader's


@dataclass(frozen=True)
class Failure:
    """The allocation that failed last. The program may have caught the error."""

    device: str
    size: int
    step: int
    clock: int
    time: float
    count: int  # of failures so far
    stack: tuple[Frame, ...]  # innermost first


@dataclass(frozen=True)
class Pauses:
    count: int = 0
    seconds: float = 0.0
    longest: float = 0.0


@dataclass(frozen=True)
class Room:
    """One CUDA device."""

    total: int
    allocated: int
    reserved: int
    limit: int  # what torch may reserve, given its memory fraction and other users of the device
    free: int


@dataclass(frozen=True)
class Segment:
    """What the CUDA allocator has taken from the device in one piece."""

    device: str
    address: int
    size: int
    allocated: int
    in_pool: bool


@dataclass(frozen=True)
class Facts:
    occasion: Occasion
    time: float
    step: int = 0
    live: int = 0
    live_on_cpu: int = 0
    reserved: int = 0  # by CUDA's allocator
    resident: Resident = Resident()
    floor: int = 0  # the least that was live since the last status
    clock: int = 0
    backward_passes: int = 0
    inherited_clock: int = 0  # what a forked child's parent had allocated
    is_forked: bool = False
    modules: int = 0
    cuda_note: str = ""
    fault: str = ""
    identity: Identity = Identity()
    pauses: Pauses = Pauses()
    failure: Failure | None = None
    has_heap: bool = False
    ending: Ending = Ending.UNKNOWN
    oldest_run: int = 0  # the oldest node that backward has run since the last capture
    rooms: dict[str, Room] = field(default_factory=dict)
    segments: list[Segment] = field(default_factory=list)  # only at a failure


@dataclass(frozen=True)
class Contact:
    """How to reach a supervisor."""

    address: str
    token: str
    owner: int
    directory: str
    is_watch: bool  # and not `graphtrace run`


@dataclass(frozen=True)
class Orders:
    """What a supervisor is started with."""

    contact: Contact
    listener: int  # a socket, which the supervisor gets as file 3
    job: int  # a pid
    command: int | None  # the pid of `graphtrace run`, if that started the job
    ignore: list[str]
    family: str = ""  # the same for processes that one parent started through multiprocessing
    is_first_watch: bool = True


class Topic(StrEnum):
    IMPORTING_TORCH = "importing torch"
    CANNOT_WATCH = "cannot watch"
    PROGRESS = "progress"  # of the first build
    FINISH = "finish"


@dataclass(frozen=True)
class Letter:
    """From Python, as a line of JSON."""

    topic: Topic
    text: str = ""
    exit_code: int | None = None  # the job's, negative for a signal


@dataclass
class News:
    """For watch(), or at the finish for `graphtrace run`. Findings and reports are in JSON form."""

    leaks: list[str] = field(default_factory=list)
    withdrawn: list[str] = field(default_factory=list)  # fingerprints
    warnings: list[str] = field(default_factory=list)
    complaints: list[str] = field(default_factory=list)
    report: str | None = None
    has_leaks: bool = False
    has_gaps: bool = False  # some process was not watched
    saw_torch: bool = False
