"""The life of a block, and the stretch of a run that it is in. Times are positions in the log."""

from dataclasses import dataclass, field

from graphtrace.model.peak import Category
from graphtrace.source.edits import ClearSooner, Drop

NEVER = 1 << 62

# A change that may free memory sooner. A number stands for making no graph at some lines of the
# user's, and is a site that has those lines on its stack.
Cause = Drop | ClearSooner | int
Ways = frozenset[frozenset[Cause]]  # any one of these sets of changes frees a block


@dataclass(slots=True, eq=False)
class Save:
    """One block being saved for backward, by the nodes of one window."""

    at: int
    site: int  # of the first node to save it
    shape: int
    dtype: int
    used: int = 0
    nodes: set[int] = field(default_factory=set)  # that backward has yet to run
    lines: frozenset[int] = frozenset()  # of all its nodes
    released: int = NEVER


@dataclass(slots=True, eq=False)
class Block:
    size: int
    device: str
    site: int = -1
    has_node: bool = False
    born: int = -1
    step: int = -1
    died: int = NEVER
    role: Category | None = None
    pin: str = ""
    save: Save | None = None  # the latest
    ways: Ways = frozenset()


@dataclass(eq=False)
class Window:
    """One step, or a part of a long stretch with no steps."""

    step: int  # how many had ended
    start: int
    end: int = NEVER
    ran_backward: bool = False
    saves: dict[Block, Save] = field(default_factory=dict)
    ended: list[Block] = field(default_factory=list)  # lived in it, and have died since
