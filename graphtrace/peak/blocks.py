"""The life of a block, and the stretch of a run that it is in. Times are positions in the log."""

from dataclasses import dataclass, field
from typing import NamedTuple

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
    node: int = 0  # that its op made, or in backward the one that was running
    born: int = -1
    step: int = -1
    died: int = NEVER
    role: Category | None = None
    pin: str = ""
    save: Save | None = None  # the latest
    ways: Ways = frozenset()
    only_saved_at: int = NEVER  # from then on, it would be gone if nothing had saved it
    shape: tuple[int, ...] | None = None  # known for an optimizer's state


class Input(NamedTuple):
    block: Block
    used: int
    shape: int
    dtype: int


@dataclass(slots=True, eq=False)
class Op:
    """An outermost op, outside backward."""

    name: int
    at: int
    inputs: list[Input] = field(default_factory=list)
    made: list[Block] = field(default_factory=list)
    saves: list[tuple[Block, int]] = field(default_factory=list)  # with the node

    def nodes(self) -> set[int]:
        return {*(each.node for each in self.made), *(node for _, node in self.saves)} - {0}


@dataclass(eq=False)
class Window:
    """One step, or a part of a long stretch with no steps."""

    step: int  # how many had ended
    start: int
    end: int = NEVER
    ran_backward: bool = False
    saves: dict[Block, Save] = field(default_factory=dict)
    ended: list[Block] = field(default_factory=list)  # lived in it, and have died since
    ops: list[Op] = field(default_factory=list)
    began: dict[int, int] = field(default_factory=dict)  # when backward started each node
    ran: dict[int, int] = field(default_factory=dict)  # and when it had run it
    peaks: dict[str, int] = field(default_factory=dict)
    blocks: list[Block] = field(default_factory=list)  # all of them, if it is kept as a step
