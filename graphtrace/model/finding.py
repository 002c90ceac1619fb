"""One holder of memory, as plain data."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from graphtrace.model.places import Origin, Place
from graphtrace.model.records import Record
from graphtrace.model.verdict import Reason, Status


class ChainHop(NamedTuple):
    reference: str
    target: str


@dataclass
class Explanation:
    kind: str
    hops: list[ChainHop]
    change_at: int  # the hop that the first path names
    origins: list[Origin]
    saved_at: Place | None
    kept_at: Place | None
    cause: str
    fix: str
    fixed_line: str | None  # the statement at kept_at, rewritten
    gradients: str


@dataclass
class Figures(Record):
    """docs/reading-a-report.md describes the fields."""

    paths: list[str]
    bytes: int
    bytes_by_device: dict[str, int]
    nodes: int
    exact: bool
    shared_bytes: int
    shared_with: list[str]
    fingerprint: str
    bound: int | None = None
    reason_code: Reason = Reason.NO_GROWTH
    bytes_per_step: float | None = None
    nodes_per_step: float | None = None
    bytes_per_second: float | None = None
    began_at_step: int | None = None
    seconds_left: float | None = None
    ranks: list[int] | None = None
    processes: list[str] | None = None


@dataclass
class FindingRecord(Figures):
    # A snapshot can have thousands of holders, so each is explained only when someone looks.
    _explanation: Explanation | Callable[[], Explanation] = field(
        kw_only=True, repr=False, compare=False
    )

    @property
    def explanation(self) -> Explanation:
        if callable(self._explanation):
            self._explanation = self._explanation()
        return self._explanation

    @property
    def status(self) -> Status:
        return self.reason_code.status

    @property
    def held_bytes(self) -> int:
        return self.bytes + self.shared_bytes


def size_order(finding: Figures) -> tuple[int, int, int, list[str]]:
    """Sorts the largest first."""
    return -finding.bytes, -finding.shared_bytes, -finding.nodes, finding.paths
