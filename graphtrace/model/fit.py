"""The answer of `fit`, as plain data. docs/fit.md describes the fields."""

from dataclasses import dataclass, field

from graphtrace.model.records import Row


@dataclass(eq=False)
class Point(Row):
    n: int
    peak_bytes: int
    was_run: bool  # or else predicted


@dataclass(eq=False)
class Check(Row):
    n: int
    predicted_bytes: int
    measured_bytes: int

    @property
    def error(self) -> float:
        return self.measured_bytes / self.predicted_bytes - 1


@dataclass(repr=False)
class FitRecord:
    device: str
    memory_bytes: int
    largest: int
    peak_bytes: int
    reserved_bytes: int
    fixed_bytes: int
    bytes_per_item: float
    bytes_per_item_squared: float = 0.0
    largest_if_expandable: int | None = None
    margin: float = 0.0  # the share of the memory that is left unused, for the reasons in `notes`
    check: Check | None = None
    points: list[Point] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
