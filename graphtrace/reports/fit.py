"""The Fit that users hold."""

from typing import Any

from graphtrace.model import units
from graphtrace.model.fit import FitRecord
from graphtrace.model.records import to_json
from graphtrace.reports import charts, html
from graphtrace.reports.style import Page

BAR = 40
WORTH_A_SETTING = 1.03


class Fit(FitRecord):
    """docs/fit.md describes the fields."""

    @property
    def verdict(self) -> str:
        memory = units.size(self.memory_bytes)
        return f"The largest n that fits in {memory} on {self.device} is {self.largest:,}."

    @property
    def details(self) -> list[str]:
        reserved = f", with {units.size(self.reserved_bytes)} reserved" * (self.device != "cpu")
        terms = [f"{units.size(self.fixed_bytes)} fixed", f"{units.size(self.bytes_per_item)} × n"]
        terms += [f"{units.size(self.bytes_per_item_squared)} × n²"] * (
            self.bytes_per_item_squared >= 1
        )
        found = [f"Its peak is {units.size(self.peak_bytes)}{reserved}: {' + '.join(terms)}."]
        if check := self.check:
            off = f"{abs(check.error):.2%} {'over' if check.error > 0 else 'under'} the prediction"
            found.append(
                f"A run at n = {check.n:,} had a peak of {units.size(check.measured_bytes)}, "
                f"{off if check.error else 'as predicted'}."
            )
        if (self.largest_if_expandable or 0) >= WORTH_A_SETTING * self.largest:
            found.append(
                "With PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True, "
                f"{self.largest_if_expandable:,} would fit."
            )
        return found

    def to_dict(self) -> dict[str, Any]:
        found: dict[str, Any] = to_json(self)
        return found

    def to_html(self) -> str:
        return html.render_page(
            "fit.html", self.verdict, False, charts.of_fit(self), self.notes, fit=self
        )

    def render(self, colour: bool = False) -> str:
        page = Page(colour)
        page.line((self.verdict, "title"))
        for sentence in self.details:
            page.paragraph(sentence)
        page.gap()
        highest = max(self.memory_bytes, *(each.peak_bytes for each in self.points))
        rows = [
            [
                f"n = {each.n:,}",
                units.size(each.peak_bytes),
                "run" if each.was_run else "predicted",
                "█" * round(BAR * each.peak_bytes / highest),
            ]
            for each in self.points
        ]
        page.table(rows, (1,))
        page.gap()
        for note in self.notes:
            page.paragraph(f"Note: {note}.", indent=0, style="faint")
        return str(page)

    __str__ = __repr__ = render
