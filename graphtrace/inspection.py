"""The Snapshot that users hold: one heap, and every question that can be asked of it."""

import os
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np

from graphtrace.errors import GraphtraceError
from graphtrace.explain.autograd import Allocation, Graph, Saved, Tables
from graphtrace.explain.diagnosis import Diagnosis
from graphtrace.growth.history import History
from graphtrace.growth.ignore import Ignore
from graphtrace.growth.suspect import Look
from graphtrace.heap.holdings import freed_by
from graphtrace.model import units
from graphtrace.model.evidence import Setting
from graphtrace.model.settings import ignore_rules
from graphtrace.model.table import Table
from graphtrace.peak.breakdown import by_category
from graphtrace.reports.finding import Finding
from graphtrace.reports.report import Report
from graphtrace.runtime import capture
from graphtrace.runtime.failure import shortage_of
from graphtrace.shortage.inquiry import Past
from graphtrace.snapshots import file
from graphtrace.snapshots.heap import Heap


class Snapshot:
    """Who owned which tensors and autograd nodes at one moment. It refers to none of them."""

    def __init__(self, heap: Heap) -> None:
        self.diagnosis = Diagnosis(heap)
        self.tables = Tables(self.diagnosis)

    @cached_property
    def holders(self) -> Table[Finding]:
        """What holds the memory, largest first."""
        return Table(map(Finding.of, self.diagnosis.holders))

    @cached_property
    def graphs(self) -> Table[Graph]:
        return Table(self.tables.graphs())

    @cached_property
    def saved(self) -> Table[Saved]:
        """Each activation saved for backward, with the references that pin it."""
        return Table(self.tables.saved())

    @cached_property
    def allocations(self) -> Table[Allocation]:
        return Table(self.tables.allocations())

    def why(self, subject: object) -> Finding:
        """What keeps this object alive. If the snapshot lacks it, a new capture is taken."""
        diagnosis = self.diagnosis
        if not diagnosis.heap.sources.texts:
            raise GraphtraceError("why() takes live objects, which a loaded snapshot cannot know")
        vertex = capture.vertex_of(diagnosis.heap, subject)
        if vertex is None:
            diagnosis = Diagnosis(capture.capture(subject, with_host=False))
            vertex = capture.vertex_of(diagnosis.heap, subject)
        if vertex is None:
            raise TypeError(
                f"why() cannot follow references to objects of type {type(subject).__name__}"
            )
        return Finding.of(diagnosis.why(vertex))

    def freed_by(self, *paths: str) -> int:
        """The bytes freed if exactly these references go and the collector then runs."""
        return int(np.sum(self.diagnosis.heap.size[freed_by(self.diagnosis.paths, list(paths))]))

    def diff(self, earlier: "Snapshot", ignore: Iterable[str] = ()) -> Report:
        """A report on the holders that have grown since `earlier`."""
        if not isinstance(earlier, Snapshot):
            raise TypeError(f"diff() takes an earlier Snapshot, not {type(earlier).__name__}")
        return self.compare(earlier, Ignore(ignore_rules(ignore)), None)

    def compare(self, earlier: "Snapshot", ignore: Ignore, error: BaseException | None) -> Report:
        """As diff(). This snapshot has the frames of `error`, which may be for lack of memory."""
        before, now = earlier.diagnosis.ledger, self.diagnosis.ledger
        steps = now.step - before.step
        span = (
            units.counted(steps, "step")
            if steps > 0
            else f"{abs(now.time - before.time):.1f} seconds"
        )
        history = History(ignore)
        history.remember(before)
        history.observe(self.diagnosis, Look(Setting.COMPARED, is_last=True))
        report = history.report(self.diagnosis)
        if error:
            report.out_of_memory = shortage_of(error, self.diagnosis, Past(history.heeded()))
        return Report.of(report, span)

    def report(self) -> Report:
        return Report.of(replace(self.diagnosis.report(), by_category=by_category(self.diagnosis)))

    def save(self, path: str | os.PathLike[str]) -> None:
        self.diagnosis.gather_sources()
        file.write(self.diagnosis.heap, Path(path))

    def __repr__(self) -> str:
        return str(self.report())

    def _repr_html_(self) -> str:
        return self.report()._repr_html_()


def snapshot() -> Snapshot:
    """Captures the running process. Without tracing, only the origins are missing."""
    return Snapshot(capture.capture())


def load(path: str | os.PathLike[str]) -> Snapshot:
    """Opens a saved snapshot. Needs neither torch nor a compiler."""
    return Snapshot(file.read(Path(path)))
