"""Lines of source, and the memory that they stand for."""

from dataclasses import dataclass

from graphtrace.model.records import Row


@dataclass(eq=False)
class Place(Row):
    file: str
    line: int
    code: str


@dataclass(eq=False)
class Origin(Place):
    """A line that made some of a holder's memory."""

    op: str | None
    bytes: int
    nodes: int
    module: str | None
    module_class: str | None
    stack: list[str]


@dataclass(eq=False)
class LineTotal(Place):
    device: str
    bytes: int
    op: str | None


@dataclass(eq=False)
class ModuleTotal(Row):
    module: str
    bytes: int
