"""One step's peak, as plain data and as text."""

import html
from dataclasses import dataclass
from typing import Any

from graphtrace.model import units
from graphtrace.model.table import Table
from graphtrace.peak.tables import fold_layers
from graphtrace.reports import wording
from graphtrace.reports.finding import Finding
from graphtrace.reports.style import Page, location

Rows = list[dict[str, Any]]
MOST_ROWS = 6


@dataclass(repr=False)
class Profile:
    """docs/profile.md describes the fields."""

    device: str
    peak_bytes: int
    start_bytes: int
    end_bytes: int
    categories: dict[str, int]
    saved_bytes: int
    saved_bytes_left: int
    ran_backward: bool
    left_in: list[str]
    saved: Rows
    saved_by_line: Rows
    saved_by_module: Rows
    saved_by_op: Rows
    temporaries: Rows
    waste: Rows
    growing: list[Finding] | None  # None where only one step was seen

    def __post_init__(self) -> None:
        for name in (
            "saved",
            "saved_by_line",
            "saved_by_module",
            "saved_by_op",
            "temporaries",
            "waste",
        ):
            setattr(self, name, Table(getattr(self, name)))

    @property
    def verdict(self) -> str:
        if self.growing:
            leaks = wording.listed([each.paths[0] for each in self.growing])
            leak = f"This looks like a leak: {leaks} grew in two steps running. "
            leak += "find_leaks() can confirm it. "
        else:
            leak = (
                "" if self.growing is None else "This is no leak: nothing grows from step to step. "
            )
        saved, left = units.size(self.saved_bytes), units.size(self.saved_bytes_left)
        if not self.saved_bytes:
            return leak + "The step saves nothing for backward."
        holder = f", held by {wording.listed(self.left_in)}" if self.left_in else ""
        if self.saved_bytes_left * 50 > self.saved_bytes:
            why = (
                "Memory does not all come back after backward"
                if self.ran_backward
                else "No backward ran"
            )
            return (
                leak
                + f"{why}: {left} of the {saved} saved is still there at the step's end{holder}."
            )
        when = "after backward" if self.ran_backward else "when the graph is dropped"
        return leak + f"Memory comes back {when}: the {saved} saved for backward is freed."

    def to_dict(self) -> dict[str, Any]:
        growing = None if self.growing is None else [each.to_dict() for each in self.growing]
        return {**vars(self), "growing": growing, "verdict": self.verdict}

    def render(self, colour: bool = False) -> str:
        page = Page(colour)
        start, end = units.size(self.start_bytes), units.size(self.end_bytes)
        page.line(
            (f"Peak of one step: {units.size(self.peak_bytes)} on {self.device}", "title"),
            f" (from {start} to {end})",
        )
        page.paragraph(self.verdict)
        page.gap()
        page.table(
            [
                [*self._share(size), name.replace("_", " ")]
                for name, size in self.categories.items()
            ],
            (0, 1),
        )
        for waste in self.waste:
            page.gap()
            page.line("  ", (location(waste["file"], waste["line"]), "name"), "  ", waste["code"])
            page.paragraph(waste["message"], indent=4)
        self._table(
            page,
            "Saved for backward in one step, by line",
            [[*self._size(row), *self._line(row)] for row in self.saved_by_line],
        )
        self._table(
            page,
            "By module",
            [
                [*self._size(row), row["module"] or "(none)"]
                for row in fold_layers(self.saved_by_module)
            ],
        )
        self._table(
            page,
            "By op",
            [[*self._size(row), row["op"] or "(made earlier)"] for row in self.saved_by_op],
        )
        self._table(
            page,
            "Temporaries at the peak",
            [
                [*self._size(row), location(row["file"], row["line"]), row["op"] or "", row["code"]]
                for row in self.temporaries
            ],
        )
        return str(page)

    def _share(self, size: int) -> list[str]:
        return [units.size(size), f"{size / max(self.peak_bytes, 1):.0%}"]

    @staticmethod
    def _size(row: dict[str, Any]) -> list[str]:
        return [units.size(row["bytes"]), f"{row['count']:,} ×"]

    def _line(self, row: dict[str, Any]) -> list[str]:
        largest = next(
            each
            for each in self.saved
            if (each["file"], each["line"]) == (row["file"], row["line"])
        )
        shape = "" if largest["shape"] is None else f"{tuple(largest['shape'])} "
        return [shape + largest["dtype"], location(row["file"], row["line"]), row["code"]]

    @staticmethod
    def _table(page: Page, title: str, rows: list[list[str]]) -> None:
        if rows:
            page.gap()
            page.line((title, "title"))
            page.table(rows[:MOST_ROWS], (0, 1))

    __str__ = __repr__ = render

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(self.render())}</pre>"
