"""The Profile that users hold."""

import dataclasses
import html
from dataclasses import dataclass
from typing import Any

from graphtrace.model import units
from graphtrace.model.peak import Remedy, Saving
from graphtrace.model.places import location
from graphtrace.model.records import to_json
from graphtrace.model.report import OutOfMemory, Sample
from graphtrace.model.table import Table
from graphtrace.peak.summary import PeakRecord
from graphtrace.peak.tables import fold_layers, layers_together, totals
from graphtrace.reports import charts, peaks, wording
from graphtrace.reports.finding import Finding
from graphtrace.reports.html import render_page
from graphtrace.reports.style import Page

MOST_ROWS = 6
TOTALS = ("categories", "saved_by_line", "saved_by_module", "saved_by_op", "verdict")


@dataclass(repr=False)
class Profile(PeakRecord):
    """docs/profile.md describes the fields."""

    remedies: list[Remedy]
    growing: list[Finding] | None  # None where no two steps were compared
    is_whole_run: bool
    out_of_memory: OutOfMemory | None
    timeline: list[Sample]
    notes: list[str]

    def __post_init__(self) -> None:
        for name in ("parts", "saved", "temporaries", "savings", "waste", "remedies"):
            setattr(self, name, Table(getattr(self, name)))

    @property
    def categories(self) -> dict[str, int]:
        return {part.category.value: part.bytes for part in self.parts}

    @property
    def saved_by_line(self) -> Table[dict[str, Any]]:
        return Table(totals(self.saved, "file", "line", "code"))

    @property
    def saved_by_module(self) -> Table[dict[str, Any]]:
        return Table(totals(self.saved, "module"))

    @property
    def saved_by_op(self) -> Table[dict[str, Any]]:
        return Table(totals(self.saved, "op"))

    @property
    def verdict(self) -> str:
        if self.out_of_memory:
            return "It ran out of memory, so this is the part that ran."
        leak = "" if self.growing is None else "This is no leak: nothing grows from step to step. "
        if self.growing:
            leaks = wording.listed([each.paths[0] for each in self.growing])
            leak = f"This looks like a leak: {leaks} grew again in this step. "
            leak += "find_leaks() can confirm it. "
        return leak + self._what_comes_back()

    def _what_comes_back(self) -> str:
        saved, left = units.size(self.saved_bytes), units.size(self.saved_bytes_left)
        if not self.saved_bytes:
            return "The step saves nothing for backward."
        if self.saved_bytes_left * 50 <= self.saved_bytes:
            when = "after backward" if self.ran_backward else "when the graph is dropped"
            return f"Memory comes back {when}: the {saved} saved for backward is freed."
        why = (
            "Memory does not all come back after backward"
            if self.ran_backward
            else "No backward ran"
        )
        holder = f", held by {wording.listed(self.left_in)}" if self.left_in else ""
        return f"{why}: {left} of the {saved} saved is still there at the step's end{holder}."

    def to_dict(self) -> dict[str, Any]:
        names = [each.name for each in dataclasses.fields(self) if each.name != "growing"]
        growing = None if self.growing is None else [each.to_dict() for each in self.growing]
        return {name: to_json(getattr(self, name)) for name in (*names, *TOTALS)} | {
            "growing": growing
        }

    def render(self, colour: bool = False) -> str:
        page = Page(colour)
        if self.out_of_memory:
            peaks.write_out_of_memory(page, self.out_of_memory)
        self._opening(page)
        for saving in (*self.savings, *self.waste):
            self._saving(page, saving)
        if self.patch:
            page.gap()
            how = "`graphtrace profile --format patch`" if self.is_whole_run else "`profile.patch`"
            size = units.size(self.patched_peak_bytes)
            page.paragraph(f"{how} gives a patch that lowers the peak to {size}.", 0, "good")
        peaks.write_remedies(page, peaks.IN_PROFILE, self.remedies)
        saved, by_module = layers_together(self.saved), fold_layers(self.saved_by_module)
        _table(page, "Saved for backward in one step", list(map(peaks.tensor_row, saved)))
        _table(page, "By module", [[*_size(row), row["module"] or "(none)"] for row in by_module])
        _table(page, "By op", [[*_size(r), r["op"] or "(made earlier)"] for r in self.saved_by_op])
        temporaries = layers_together(self.temporaries)
        _table(page, "Temporaries at the peak", list(map(peaks.tensor_row, temporaries)))
        page.gap()
        for note in self.notes:
            page.paragraph(f"Note: {note}.", indent=0, style="faint")
        return str(page)

    def _opening(self, page: Page) -> None:
        size = f"{units.size(self.peak_bytes)} on {self.device}"
        if self.is_whole_run:
            page.line(
                (f"Peak of the run: {size}", "title"), f", {peaks.when(self.stage, self.step)}"
            )
        else:
            start, end = units.size(self.start_bytes), units.size(self.end_bytes)
            page.line((f"Peak of one step: {size}", "title"), f" (from {start} to {end})")
        if self.at.file:
            page.line("  ", (peaks.spot(self.at), "name"), "  ", (self.at.library or self.at).code)
        if self.saved_bytes or self.out_of_memory or not self.is_whole_run:
            page.paragraph(self.verdict)
        page.gap()
        page.table(peaks.part_rows(self.parts), (0, 1))

    def _saving(self, page: Page, saving: Saving) -> None:
        page.gap()
        page.line("  ", (location(saving.file, saving.line), "name"), "  ", saving.code)
        page.paragraph(peaks.saving(saving), indent=4)

    def to_html(self) -> str:
        """One page that needs no network."""
        size = f"{units.size(self.peak_bytes)} on {self.device}"
        whose = (
            f"run is {size}, {peaks.when(self.stage, self.step)}"
            if self.is_whole_run
            else f"step is {size}"
        )
        verdict = f"The peak of the {whose}."
        if self.patch:
            verdict += f" A patch lowers it to {units.size(self.patched_peak_bytes)}."
        peak = charts.Mark("peak", self.step, self.peak_bytes)
        drawn = charts.of_peak(self.parts, [*self.saved, *self.temporaries], self.timeline, peak)
        tables = [
            ("Saved for backward in one step", layers_together(self.saved)),
            ("Temporaries at the peak", layers_together(self.temporaries)),
        ]
        is_bad = bool(self.out_of_memory or self.growing)
        return render_page(
            "profile.html", verdict, is_bad, drawn, self.notes, profile=self, tables=tables
        )

    __str__ = __repr__ = render

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(self.render())}</pre>"


def _size(row: dict[str, Any]) -> list[str]:
    return [units.size(row["bytes"]), f"{row['count']:,} ×"]


def _table(page: Page, title: str, rows: list[list[str]]) -> None:
    if rows:
        page.gap()
        page.line((title, "title"))
        page.table(rows[:MOST_ROWS], (0, 1))
