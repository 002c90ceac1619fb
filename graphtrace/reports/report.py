"""The Report that users hold."""

import dataclasses
from typing import Any

from graphtrace.model.records import from_json, to_json
from graphtrace.model.report import ReportRecord, Summary
from graphtrace.model.table import Table
from graphtrace.model.verdict import Reason
from graphtrace.reports import html, text
from graphtrace.reports.finding import Finding

FORMAT, VERSION = "graphtrace-report", 1
LISTS = ("leaks", "growing", "holders")


class Report(ReportRecord[Finding]):
    """docs/reading-a-report.md describes the fields."""

    @classmethod
    def of(cls, record: ReportRecord[Any], measured: str | None = None) -> "Report":
        fields: dict[str, Any] = vars(record) | {"measured": measured or record.measured}
        fields |= {name: Table(map(Finding.of, fields[name])) for name in LISTS}
        return cls(**fields)

    def to_dict(self) -> dict[str, Any]:
        findings = {name: [each.to_dict() for each in getattr(self, name)] for name in LISTS}
        summary = {e.name: to_json(getattr(self, e.name)) for e in dataclasses.fields(Summary)}
        return {"format": FORMAT, "version": VERSION, **findings, **summary}

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> "Report":
        leaks = [{"reason_code": Reason.GREW} | each for each in data["leaks"]]
        stored = {"leaks": leaks, "growing": data.get("growing", []), "holders": data["holders"]}
        fields = vars(from_json(Summary, data))
        fields |= {name: Table(map(Finding.from_dict, each)) for name, each in stored.items()}
        report = cls(**fields)
        for process in report.processes:
            process.name = process.name or f"rank {process.rank}"
        return report

    def to_html(self) -> str:
        """One page that needs no network."""
        return html.render_report(self)

    def render(self, colour: bool = False) -> str:
        return text.render(self, colour)

    __str__ = __repr__ = render

    def _repr_html_(self) -> str:
        return html.render_fragment(self)
