"""One report for all the processes of a run."""

from collections import Counter
from pathlib import Path
from typing import Any

from graphtrace.errors import FileFormatError, GraphtraceError
from graphtrace.explain.diagnosis import largest_first
from graphtrace.model import units
from graphtrace.model.finding import Finding
from graphtrace.model.table import Table
from graphtrace.reports import report as report_format
from graphtrace.reports.report import Report
from graphtrace.reports.wording import listed
from graphtrace.supervisor import directory


def read_report(path: Path) -> Report:
    data = directory.read_json(path, report_format.FORMAT, report_format.VERSION)
    try:
        return Report.from_dict(data)
    except (LookupError, TypeError) as error:
        raise FileFormatError(f"{path} is damaged ({error!r})") from error


def read_run(folder: Path) -> tuple[list[dict[str, Any]], list[str]]:
    """The statuses of the latest run, by rank, and notes on what is left out."""
    everyone, notes = directory.statuses(folder)
    if not everyone:
        raise GraphtraceError(notes[0] if notes else f"{folder} has no files of a watched job")
    run = directory.latest_run(everyone)
    if len(everyone) > len(run):
        notes.append(f"left out: the files of earlier runs ({len(everyone) - len(run)} in all)")
    if missing := sorted(set(range(run[0]["world_size"])) - {status["rank"] for status in run}):
        notes.append(f"missing: no files from rank {listed(list(map(str, missing)), quote='')}")
    if killed := [str(s["rank"]) for s in run if not s["finished"] and not directory.is_running(s)]:
        notes.append(
            f"rank {listed(killed, quote='')} ended without a last report, as a killed process does"
        )
    return run, notes


def merged_report(folder: Path) -> Report:
    """A finding's figures are from the rank where it is largest. Totals add up all ranks."""
    run, notes = read_run(folder)
    merged = Report(notes=notes)
    leaks: dict[str, Finding] = {}
    holders: dict[str, Finding] = {}
    live, lines = Counter[str](), dict[tuple[str, int, str], dict[str, Any]]()
    for status in run:
        path, rank = directory.file_of(status, directory.REPORT), status["rank"]
        try:
            report = read_report(path) if path.exists() else Report()
        except FileFormatError as error:
            if len(run) == 1:
                raise
            report = Report(notes=[str(error)])
        _merge_findings(leaks, report.leaks, rank)
        _merge_findings(holders, report.holders, rank)
        if report.out_of_memory and not merged.out_of_memory:
            merged.out_of_memory = report.out_of_memory | ({"rank": rank} if len(run) > 1 else {})
        merged.notes += [note for note in report.notes if note not in merged.notes]
        merged.by_module = merged.by_module or report.by_module
        merged.more_holders = max(merged.more_holders, report.more_holders)

        # The status is newer than the last capture, unless that was the closing one.
        closed = status["finished"] and report.live_bytes
        own_bytes = report.live_bytes if closed else status["live_bytes"]
        live.update(own_bytes)
        for line in report.by_line if closed else status["by_line"]:
            lines.setdefault((line["file"], line["line"], line["device"]), line | {"bytes": 0})[
                "bytes"
            ] += line["bytes"]
        facts = {
            key: status[key] for key in ("rank", "host", "pid", "step", "finished", "timeline")
        }
        merged.processes.append(facts | {"live_bytes": own_bytes, "leaks": len(report.leaks)})

    merged.leaks, merged.holders = (
        Table(largest_first([*leaks.values()])),
        Table(largest_first([*holders.values()])),
    )
    merged.live_bytes, merged.timeline = dict(live), run[0]["timeline"]
    merged.by_line = sorted(lines.values(), key=lambda line: -line["bytes"])
    merged.measured = measured(
        max(s["step"] for s in run), max(s["time"] - s["started"] for s in run)
    )
    if len(run) > 1:
        merged.measured += f" on {len(run):,} ranks"
    return merged


def measured(steps: int, seconds: float) -> str:
    return units.counted(steps, "step") if steps else units.duration(max(seconds, 1))


def _merge_findings(merged: dict[str, Finding], findings: list[Finding], rank: int) -> None:
    for finding in findings:
        known = merged.get(finding.fingerprint)
        finding.ranks = known.ranks if known and known.ranks else []
        finding.ranks += [rank] * (rank not in finding.ranks[-1:])
        if not known or finding.bytes > known.bytes:
            merged[finding.fingerprint] = finding
