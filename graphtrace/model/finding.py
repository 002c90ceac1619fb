"""One holder of memory, as plain data."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from graphtrace.snapshots.sites import Record

Place = dict[str, Any]  # file, line and code; origins have more


@dataclass
class Explanation:
    kind: str
    hops: list[list[str]]  # each a reference and what it leads to
    change_at: int  # the hop that the first path names
    origins: list[Place]
    saved_at: Place | None
    kept_at: Place | None
    cause: str
    fix: str
    fixed_line: str | None  # the statement at kept_at, rewritten
    gradients: str


@dataclass
class Finding(Record):
    """docs/reading-a-report.md describes the fields."""

    paths: list[str]
    bytes: int
    bytes_by_device: dict[str, int]
    nodes: int
    exact: bool
    shared_bytes: int
    shared_with: list[str]
    fingerprint: str
    # A snapshot can have thousands of holders, so each is explained only when someone looks.
    _explanation: Explanation | Callable[[], Explanation] = field(repr=False, compare=False)
    bound: int | None = None
    bytes_per_step: float | None = None
    nodes_per_step: float | None = None
    bytes_per_second: float | None = None
    seconds_left: float | None = None
    ranks: list[int] | None = None

    @property
    def explanation(self) -> Explanation:
        if callable(self._explanation):
            self._explanation = self._explanation()
        return self._explanation

    @property
    def kind(self) -> str:
        return self.explanation.kind

    @property
    def chain(self) -> list[str]:
        return [f"{name}: {what}" if what else name for name, what in self.explanation.hops]

    @property
    def origins(self) -> list[Place]:
        return self.explanation.origins

    @property
    def saved_at(self) -> Place | None:
        return self.explanation.saved_at

    @property
    def kept_at(self) -> Place | None:
        return self.explanation.kept_at

    @property
    def fixed_line(self) -> str | None:
        return self.explanation.fixed_line

    @property
    def advice(self) -> str:
        told = self.explanation
        fix = f"Fix: {told.fix}" if told.fix else ""
        changed = f"Write: {told.fixed_line}" if told.fixed_line else ""
        return " ".join(filter(None, [told.cause, fix, told.gradients, changed]))

    def to_dict(self) -> dict[str, Any]:
        explained = dataclasses.asdict(self.explanation)
        fields = {name: value for name, value in vars(self).items() if name != "_explanation"}
        return {**fields, "chain": self.chain, "advice": self.advice, **explained}

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> "Finding":
        def fields_of(kind: type) -> dict[str, Any]:
            return {f.name: data[f.name] for f in dataclasses.fields(kind) if f.name[0] != "_"}

        return cls(_explanation=Explanation(**fields_of(Explanation)), **fields_of(cls))

    def __str__(self) -> str:
        from graphtrace.reports import text

        return text.render_finding(self)
