"""Mechanical changes to the user's source."""

from dataclasses import dataclass
from typing import NamedTuple


class Gap(NamedTuple):
    """The place just before or after the statement that starts on a line."""

    line: int
    is_after: bool


@dataclass(frozen=True)
class Drop:
    """`del name`, or `name = None` where the name may be unbound."""

    file: str
    gap: Gap
    name: str
    is_bound: bool


@dataclass(frozen=True)
class ClearSooner:
    """Moves a zero_grad() statement up its block."""

    file: str
    gap: Gap
    line: int
    owner: tuple[str, ...]  # the optimizer's or the module's dotted name


@dataclass(frozen=True)
class NoGrad:
    """Decorates a function, or wraps a statement."""

    file: str
    line: int
    last_line: int
    function: str = ""  # its name, if it is one


@dataclass(frozen=True)
class Rewrite:
    """Replaces the statement on a line that is most like `new`."""

    file: str
    line: int
    new: str


Edit = Drop | ClearSooner | NoGrad | Rewrite


def statements_for(drops: list[Drop]) -> list[str]:
    bound, others = ([e.name for e in drops if e.is_bound == kind] for kind in (True, False))
    return [f"del {', '.join(bound)}"] * bool(bound) + [" = ".join([*others, "None"])] * bool(
        others
    )
