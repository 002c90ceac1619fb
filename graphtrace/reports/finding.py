"""The Finding that users hold."""

import dataclasses
from typing import Any

from graphtrace.model.finding import Explanation, Figures, FindingRecord
from graphtrace.model.places import Origin, Place
from graphtrace.model.records import from_json, to_json
from graphtrace.reports import text, wording


class Finding(FindingRecord):
    """docs/reading-a-report.md describes the fields."""

    @classmethod
    def of(cls, record: FindingRecord) -> "Finding":
        return cls(**vars(record))

    @property
    def kind(self) -> str:
        return self.explanation.kind

    @property
    def reason(self) -> str:
        return wording.REASONS[self.reason_code]

    @property
    def chain(self) -> list[str]:
        return [f"{name}: {what}" if what else name for name, what in self.explanation.hops]

    @property
    def origins(self) -> list[Origin]:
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
        names = [each.name for each in dataclasses.fields(Figures)]
        names += ["status", "reason", "chain", "advice"]
        return {
            **{name: to_json(getattr(self, name)) for name in names},
            **to_json(self.explanation),
        }

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> "Finding":
        return cls(**vars(from_json(Figures, data)), _explanation=from_json(Explanation, data))

    def __str__(self) -> str:
        return text.render_finding(self)

    __repr__ = __str__
