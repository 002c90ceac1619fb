"""The rewritten lines of a report's leaks, as one diff."""

import ast
from pathlib import Path

from graphtrace.reports.report import Report
from graphtrace.source import patch
from graphtrace.source.edits import Edit, NoGrad, Rewrite
from graphtrace.source.parsing import parse


def render(report: Report, folder: Path) -> str:
    """A line that has changed since the run is left alone."""
    edits: list[Edit] = []
    for leak in report.leaks:
        place = leak.kept_at
        if not (place and leak.fixed_line and patch.is_within(place.file, folder)):
            continue
        if patch.line_of(place.file, place.line) != place.code:
            continue
        match parse(leak.fixed_line).body:
            case [ast.With()]:
                edits.append(NoGrad(place.file, place.line, place.line))
            case [_]:
                edits.append(Rewrite(place.file, place.line, leak.fixed_line))
    return patch.unified_diff(dict.fromkeys(edits), folder)
