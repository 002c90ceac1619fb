"""One report for all the processes of a run."""

from collections import Counter, defaultdict
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from graphtrace.errors import FileFormatError, GraphtraceError
from graphtrace.host import tree
from graphtrace.model import peak, units
from graphtrace.model.finding import size_order
from graphtrace.model.peak import peak_order
from graphtrace.model.places import LineTotal, ModuleTotal
from graphtrace.model.report import Caught, Process
from graphtrace.model.table import Table
from graphtrace.peak.breakdown import MOST_PINS
from graphtrace.reports.finding import Finding
from graphtrace.reports.report import LISTS, Report
from graphtrace.reports.wording import listed
from graphtrace.supervisor import directory, runs
from graphtrace.supervisor.directory import Entry, ProcessStatus


class Part(NamedTuple):
    status: ProcessStatus
    report: Report


def in_order(status: ProcessStatus) -> tuple[bool, int, float]:
    return status.is_helper, status.rank, status.started


def read_run(folder: Path) -> tuple[list[Entry], list[str]]:
    """The processes of the latest run, by rank, and notes on what is left out."""
    everyone, notes = directory.entries(folder)
    if not everyone:
        raise GraphtraceError(notes[0] if notes else f"{folder} has no files of a watched job")
    run = sorted(runs.runs_of(everyone)[0].entries, key=lambda each: in_order(each.status))
    if len(everyone) > len(run):
        notes.append(f"left out: the files of earlier runs ({len(everyone) - len(run)} in all)")
    world_size = max(each.status.world_size for each in run)
    if missing := sorted(set(range(world_size)) - {each.status.rank for each in run}):
        notes.append(f"missing: no files from rank {listed(list(map(str, missing)), quote='')}")
    return run, notes


def report_on(folder: Path) -> Report:
    run, notes = read_run(folder)

    def report_of(entry: Entry) -> Report:
        path = entry.file(directory.REPORT)
        try:
            return directory.read_report(path) if path.exists() else Report()
        except FileFormatError as error:
            if len(run) == 1:
                raise
            return Report(notes=[str(error)])

    return merged([Part(entry.status, report_of(entry)) for entry in run], notes)


def merged(parts: list[Part], notes: list[str]) -> Report:
    """A finding's figures are from the process where it is largest. Totals add up all of them."""
    gaps = [gap for part in parts for gap in part.status.unwatched + part.report.unwatched]
    whole = Report(notes=notes + _notes_on_kills(parts), unwatched=list(dict.fromkeys(gaps)))
    by_age = sorted((part.status for part in parts), key=lambda status: status.time)
    hosts = {each.supervisor: each.host_memory for each in by_age if each.host_memory}
    whole.host = tree.joined(list(hosts.values()))
    parts = sorted(parts, key=lambda part: in_order(part.status))
    parts = [part for part in parts if _has_worked(part)] or parts[:1]  # not a launcher, say
    for name in LISTS:
        setattr(whole, name, _merged_findings(parts, name))
    leaking = {each.fingerprint for each in whole.leaks}
    whole.growing = Table(each for each in whole.growing if each.fingerprint not in leaking)

    live, modules = Counter[str](), Counter[tuple[str, str]]()
    lines: dict[tuple[str, int, str], LineTotal] = {}
    for status, report in parts:
        if (shortage := report.out_of_memory) and not whole.out_of_memory:
            is_one_of_many = len(parts) > 1
            whole.out_of_memory = (
                replace(shortage, rank=status.rank, process=status.label)
                if is_one_of_many
                else shortage
            )
        whole.notes += [note for note in report.notes if note not in whole.notes]
        whole.more_holders = max(whole.more_holders, report.more_holders)
        whole.ignored = max(whole.ignored, report.ignored)
        modules.update({(each.module, each.kind): each.bytes for each in report.by_module})
        # The status is newer than the last capture, unless that was the closing one.
        newest = report if status.finished and report.live_bytes else status
        live.update(newest.live_bytes)
        for line in newest.by_line:
            key = line.file, line.line, line.device
            lines.setdefault(key, replace(line, bytes=0)).bytes += line.bytes
        whole.processes.append(_process(status, dict(newest.live_bytes), len(report.leaks)))

    peaks = filter(None, (part.status.peak or part.report.peak for part in parts))
    whole.peak = max(peaks, key=lambda each: peak_order(each.device, each.bytes), default=None)
    if caught := [part.report.caught for part in parts if part.report.caught]:
        explained = filter(None, (each.largest for each in caught))
        largest = max(explained, key=lambda each: each.requested, default=None)
        whole.caught = Caught(sum(each.count for each in caught), largest)
    whole.live_bytes = dict(live)
    whole.by_line = sorted(lines.values(), key=lambda line: -line.bytes)
    whole.by_module = [
        ModuleTotal(name, size, kind) for (name, kind), size in modules.most_common()
    ]
    whole.by_category = _added_up([part.report.by_category for part in parts])
    if parts:
        first = parts[0].status
        whole.timeline, whole.reserved, whole.limit = first.timeline, first.reserved, first.limit
        whole.measured = _span([part.status for part in parts])
    return whole


def measured(steps: int, seconds: float) -> str:
    return units.counted(steps, "step") if steps else units.duration(max(seconds, 1))


def _added_up(lists: list[list[peak.Part]]) -> list[peak.Part]:
    sizes, pins = Counter[peak.Category](), defaultdict[peak.Category, Counter[str]](Counter)
    for part in (part for each in lists for part in each):
        sizes[part.category] += part.bytes
        pins[part.category].update({pin.path: pin.bytes for pin in part.pins})
    return [
        peak.Part(
            category, size, [peak.Pin(*each) for each in pins[category].most_common(MOST_PINS)]
        )
        for category, size in sizes.items()
    ]


def _has_worked(part: Part) -> bool:
    status, report = part
    if status.is_helper:
        return bool(report.leaks or report.growing or report.holders or report.out_of_memory)
    has_memory = (
        status.live_bytes
        or report.live_bytes
        or report.out_of_memory
        or report.leaks
        or report.growing
    )
    return bool(status.step or status.world_size > 1 or has_memory)


def _process(status: ProcessStatus, live_bytes: dict[str, int], leaks: int) -> Process:
    return Process(
        *(status.rank, status.host, status.pid, status.step, status.finished, status.timeline),
        *(live_bytes, leaks, status.label),
        *(status.captures, status.seconds_capturing, status.longest_pause),
    )


def _span(statuses: list[ProcessStatus]) -> str:
    span = measured(max(s.step for s in statuses), max(s.time - s.started for s in statuses))
    if len(statuses) == 1:
        return span
    are_ranks = len({s.rank for s in statuses if not s.is_helper}) == len(statuses)
    return span + (
        f" on {len(statuses):,} ranks" if are_ranks else f" in {len(statuses):,} processes"
    )


def _notes_on_kills(parts: list[Part]) -> list[str]:
    lost = [s for s, _ in parts if not s.finished and not s.is_helper and not s.is_running()]
    texts = {
        "was killed by the kernel, because the machine or its cgroup ran out of memory": [
            s.label for s, _ in parts if s.killed_for_memory
        ],
        "ended without a last report, as a killed process does": [
            s.label for s in lost if not s.killed_for_memory
        ],
    }
    return [f"{listed(names, quote='')} {text}" for text, names in texts.items() if names]


def _merged_findings(parts: list[Part], name: str) -> Table[Finding]:
    alike: dict[str, list[tuple[ProcessStatus, Finding]]] = {}
    for status, report in parts:
        for finding in getattr(report, name):
            alike.setdefault(finding.fingerprint, []).append((status, finding))
    found = [
        replace(
            max((finding for _, finding in group), key=lambda each: each.bytes),
            ranks=sorted({status.rank for status, _ in group}),
            processes=list(dict.fromkeys(status.label for status, _ in group)),
        )
        for group in alike.values()
    ]
    return Table(sorted(found, key=size_order))
