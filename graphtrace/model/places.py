"""Lines of source, and the memory that they stand for."""

import os
from dataclasses import dataclass
from typing import NamedTuple

from graphtrace.model.records import Row


class Frame(NamedTuple):
    file: str
    line: int
    function: str
    author: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line} in {self.function}"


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
    kind: str = ""  # its class


def location(file: str, line: int) -> str:
    return f"{os.path.basename(file)}:{line}" if file else "no Python stack"
