"""What every interface hands back, as plain data."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any

from graphtrace.explain import breakdown
from graphtrace.explain.diagnosis import Diagnosis, largest_first
from graphtrace.model.finding import Finding
from graphtrace.model.table import Table
from graphtrace.reports import html, text, wording

FORMAT, VERSION = "graphtrace-report", 1
MOST_HOLDERS = 200


@dataclass(repr=False)
class Report:
    """docs/reading-a-report.md describes the fields."""

    leaks: Table[Finding] = field(default_factory=Table)
    holders: Table[Finding] = field(default_factory=Table)
    more_holders: int = 0
    measured: str | None = None  # over what growth was looked for; None for one snapshot
    live_bytes: dict[str, int] = field(default_factory=dict)
    by_line: list[dict[str, Any]] = field(default_factory=list)
    by_module: list[dict[str, Any]] = field(default_factory=list)
    timeline: list[list[float]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    out_of_memory: dict[str, Any] | None = None
    processes: list[dict[str, Any]] = field(default_factory=list)

    @classmethod
    def of(
        cls,
        diagnosis: Diagnosis,
        leaks: list[Finding],
        measured: str | None,
        most: int = MOST_HOLDERS,
    ) -> "Report":
        heap, holders = diagnosis.heap, diagnosis.holders
        sizes = breakdown.site_sizes(heap)
        shown = wording.by_size_held(holders)[:most]
        return cls(
            Table(largest_first(leaks)),
            Table(largest_first(shown)),
            len(holders) - len(shown),
            measured,
            heap.bytes_by_device(heap.row[heap.buffers.vertex]),
            breakdown.by_line(heap.sites, sizes, heap.sources),
            breakdown.by_module(heap.sites, sizes),
            heap.moment.timeline,
            list(heap.moment.notes),
        )

    def to_dict(self) -> dict[str, Any]:
        findings = {
            name: [each.to_dict() for each in getattr(self, name)] for name in ("leaks", "holders")
        }
        return {"format": FORMAT, "version": VERSION, **vars(self), **findings}

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> "Report":
        fields = {each.name: data[each.name] for each in dataclasses.fields(cls)}
        for name in ("leaks", "holders"):
            fields[name] = Table(map(Finding.from_dict, data[name]))
        return cls(**fields)

    def to_html(self) -> str:
        """One page that needs no network."""
        return html.render_page(self)

    def __str__(self) -> str:
        return text.render(self)

    __repr__ = __str__

    def _repr_html_(self) -> str:
        return html.render_fragment(self)
