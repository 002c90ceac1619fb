"""What the pages draw, as plain data for page.js."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from graphtrace.model.finding import FindingRecord
from graphtrace.model.fit import FitRecord
from graphtrace.model.peak import Part, Tensors
from graphtrace.model.places import LineTotal, ModuleTotal, location
from graphtrace.model.report import Sample
from graphtrace.model.series import Point
from graphtrace.reports import peaks, wording
from graphtrace.reports.wording import Report

MOST_CURVES, MOST_LINES = 16, 300
PATH_PART = re.compile(r"\.?[^.\[]+|\[[^\]]*\]")
COLOURS = ("#4c78dd", "#d9731a", "#1f9d74", "#9a6bd6", "#d6609a", "#2a9bbb", "#9c9420", "#7c8798")
NO_MODULE = "(outside any module)"


@dataclass
class Curve:
    name: str
    x: list[float]
    y: list[int]
    colour: str
    dash: str = "solid"
    has_markers: bool = False
    has_own_axis: bool = False


@dataclass
class Mark:
    """A line across the plot, or a point if it has both coordinates."""

    label: str
    x: float | None = None
    y: int | None = None


@dataclass
class Plot:
    x_title: str
    curves: list[Curve]
    marks: list[Mark] = field(default_factory=list)


@dataclass
class Box:
    parts: list[str]  # of its name, outermost first
    bytes: int
    words: str  # that a search looks in
    note: str = ""
    leaks: bool = False


@dataclass
class Tree:
    name: str
    joiner: str
    boxes: list[Box]


@dataclass
class Charts:
    plot: Plot | None
    trees: list[Tree] = field(default_factory=list)


def colour_of(process: int) -> str:
    return COLOURS[process % len(COLOURS)]


def words_of(finding: FindingRecord) -> str:
    return " ".join(
        [*finding.paths, *(cell for row in wording.places(finding) for cell in row[1:])]
    )


def words_of_line(row: LineTotal | Tensors) -> str:
    return f"{location(row.file, row.line)} {row.code}"


class _Axis:
    """Steps where there are any, and otherwise seconds."""

    def __init__(self, samples: Sequence[Sample | Point]) -> None:
        self.has_steps = any(each.step > 1 for each in samples)
        self.title = "step" if self.has_steps else "seconds"
        self._start = min((each.time for each in samples), default=0)

    def curve(self, name: str, points: Iterable[Point], colour: str, dash: str = "solid") -> Curve:
        highest: dict[float, int] = {}
        for time, step, size in points:
            x = step if self.has_steps else time - self._start
            highest[x] = max(highest.get(x, 0), size)
        return Curve(name, list(highest), list(highest.values()), colour, dash)


def _live(timeline: list[Sample]) -> list[Point]:
    return [Point(each.time, each.step, each.live) for each in timeline]


def _one_timeline(axis: _Axis, timeline: list[Sample]) -> list[Curve]:
    highest = (Point(each.time, each.step, each.peak) for each in timeline)
    return [
        axis.curve("allocated", _live(timeline), COLOURS[0]),
        axis.curve("highest in between", highest, COLOURS[0], "dot"),
    ]


def _plot(title: str, curves: list[Curve], marks: list[Mark]) -> Plot | None:
    curves = [each for each in curves if len(each.x) > 1 and any(each.y)]
    return Plot(title, curves, marks) if curves else None


def _over_time(report: Report) -> Plot | None:
    host = report.host.timeline if report.host else []
    own = [each for process in report.processes for each in process.timeline]
    axis = _Axis([*report.timeline, *own, *host])
    largest = sorted(enumerate(report.processes), key=lambda e: -sum(e[1].live_bytes.values()))
    curves = [
        axis.curve(each.name, _live(each.timeline), colour_of(at))
        for at, each in sorted(largest[:MOST_CURVES], key=lambda each: each[0])
    ]
    curves = curves if len(curves) > 1 else _one_timeline(axis, report.timeline)
    curves.append(axis.curve("reserved", report.reserved, COLOURS[-1], "dashdot"))
    curves.append(replace(axis.curve("host", host, COLOURS[-2], "dash"), has_own_axis=True))
    marks = [Mark("the card's limit", y=report.limit)] if report.limit else []
    if report.peak:
        marks.append(Mark("peak", report.peak.step if axis.has_steps else None, report.peak.bytes))
    if began := [e.began_at_step for e in report.leaks if e.began_at_step and axis.has_steps]:
        marks.append(Mark("growth began", x=min(began)))
    return _plot(axis.title, curves, marks)


def _path_parts(path: str) -> list[str]:
    return [path] if " " in path.partition("[")[0] else PATH_PART.findall(path)


def _by_category(parts: list[Part]) -> Tree:
    boxes = []
    for part in parts:
        label, rest = peaks.label(part.category), part.bytes - sum(e.bytes for e in part.pins)
        boxes += [Box([label, pin.path], pin.bytes, f"{label} {pin.path}") for pin in part.pins]
        boxes.append(Box([label, *["(the rest)"] * bool(part.pins)], rest, label))
    return Tree("category", ": ", boxes)


def _by_module(rows: Iterable[ModuleTotal], total: int) -> Tree:
    boxes = [Box(e.module.split("."), e.bytes, f"{e.module} {e.kind}", e.kind) for e in rows]
    rest = total - sum(each.bytes for each in boxes)
    return Tree("module", ".", [*boxes, Box([NO_MODULE], rest, NO_MODULE)] if boxes else [])


def _line_box(row: LineTotal | Tensors, size: int) -> Box:
    parts = [Path(row.file).name or "no Python stack", f"{row.line}: {row.code}"]
    return Box(parts, size, words_of_line(row))


def _filled(*trees: Tree) -> list[Tree]:
    found = (Tree(t.name, t.joiner, [each for each in t.boxes if each.bytes > 0]) for t in trees)
    return [each for each in found if each.boxes]


def of_report(report: Report) -> Charts:
    leaking = {leak.paths[0] for leak in report.leaks}
    holders = [
        Box(_path_parts(e.paths[0]), e.held_bytes, words_of(e), leaks=e.paths[0] in leaking)
        for e in report.holders
    ]
    trees = _filled(
        Tree("holder", "", holders),
        _by_category(report.out_of_memory.parts if report.out_of_memory else report.by_category),
        _by_module(report.by_module, sum(report.live_bytes.values())),
        Tree("line", ":", [_line_box(row, row.bytes) for row in report.by_line[:MOST_LINES]]),
    )
    return Charts(_over_time(report), trees)


def of_peak(parts: list[Part], rows: list[Tensors], timeline: list[Sample], peak: Mark) -> Charts:
    axis, pins = _Axis(timeline), (pin for part in parts for pin in part.pins)
    modules = (
        ModuleTotal(e.module, e.bytes_at_peak, e.module_class or "") for e in rows if e.module
    )
    trees = _filled(
        _by_category(parts),
        _by_module(modules, sum(part.bytes for part in parts)),
        Tree("holder", "", [Box(_path_parts(pin.path), pin.bytes, pin.path) for pin in pins]),
        Tree("line", ":", [_line_box(row, row.bytes_at_peak) for row in rows[:MOST_LINES]]),
    )
    plot = _plot(axis.title, _one_timeline(axis, timeline), [peak]) if axis.has_steps else None
    return Charts(plot, trees)


def of_fit(fit: FitRecord) -> Charts:
    def curve(name: str, only_runs: bool, colour: str) -> Curve:
        points = [each for each in fit.points if each.was_run or not only_runs]
        x, y = [float(each.n) for each in points], [each.peak_bytes for each in points]
        return Curve(name, x, y, colour, has_markers=only_runs)

    curves = [curve("peak", False, COLOURS[0]), curve("runs", True, COLOURS[1])]
    return Charts(
        Plot("n", curves, [Mark("memory", y=fit.memory_bytes), Mark("largest", fit.largest)])
    )
