"""A peak, what it is made of, and what would lower it. docs/profile.md describes the fields."""

from dataclasses import dataclass, field
from enum import StrEnum

from graphtrace.model.places import Place
from graphtrace.model.records import Row


class Stage(StrEnum):
    LOADING = "loading"
    TRAINING = "training"
    EVALUATION = "evaluation"


class Category(StrEnum):
    PARAMETERS = "parameters"
    GRADIENTS = "gradients"
    OPTIMIZER_STATE = "optimizer_state"
    SAVED_ACTIVATIONS = "saved_activations"
    DATA = "data"
    TEMPORARIES = "temporaries"
    LEFTOVERS = "leftovers"
    OTHER = "other"


@dataclass(eq=False)
class Spot(Place):
    """The user's line, with what it was running."""

    module: str | None = None
    library: Place | None = None  # the innermost line of a library other than torch


@dataclass(eq=False, kw_only=True)
class Peak(Spot):
    device: str
    bytes: int
    reserved: int
    step: int  # the one that it is in while training, and otherwise how many had ended
    stage: Stage


@dataclass(eq=False)
class Pin(Row):
    path: str  # or a line, for what a running statement has made
    bytes: int


@dataclass(eq=False)
class Part(Row):
    category: Category
    bytes: int
    pins: list[Pin] = field(default_factory=list)


@dataclass(eq=False, kw_only=True)
class Tensors(Spot):
    """Blocks of one line, op, module, shape and dtype. `count` and `bytes` are for one step."""

    module_class: str | None = None
    op: str | None
    shape: list[int] | None
    dtype: str | None
    saved_at: Place | None = None
    count: int = 0
    bytes: int = 0
    bytes_at_peak: int = 0


class Change(StrEnum):
    DEAD = "dead"
    GRADIENTS = "gradients"
    NO_GRAD = "no_grad"
    REBUILT = "rebuilt"
    SLICE = "slice"
    UNUSED_GRAPH = "unused_graph"


@dataclass(eq=False)
class Saving(Place):
    kind: Change
    bytes: int
    peak_bytes: int  # after it
    message: str
    count: int = 1
    is_in_patch: bool = False


class Trade(StrEnum):
    CHECKPOINT = "checkpoint"
    PRECISION = "precision"
    OPTIMIZER = "optimizer"
    CHUNKED_LOSS = "chunked_loss"
    ATTENTION = "attention"


@dataclass(eq=False)
class Remedy(Row):
    kind: Trade
    peak_bytes: int  # with this change alone
    change: str
    cost: str
    code: str
    count: int = 0  # of checkpointed blocks
    changes_results: bool = False
    setting: str = ""  # a trainer's, which does the same
    peak_bytes_by_count: list[int] = field(default_factory=list)


def peak_order(device: str, size: int) -> tuple[bool, int]:
    """Of several devices' peaks, the one that matters is the greatest by this."""
    return device != "cpu", size
