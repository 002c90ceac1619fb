"""The report for a terminal or a log."""

from graphtrace.model import units
from graphtrace.model.finding import FindingRecord as Finding
from graphtrace.model.places import LineTotal, location
from graphtrace.model.verdict import Reason
from graphtrace.reports import host, peaks, wording
from graphtrace.reports.style import Page, printable
from graphtrace.reports.wording import Report

MOST_LEAKS, MOST_GROWING, MOST_HOLDERS, MOST_LINES = 10, 4, 6, 6


def render(report: Report, colour: bool = False) -> str:
    page = Page(colour)
    for gap in wording.unwatched(report):
        page.paragraph(gap, indent=0, style="bad")
    page.gap()
    if report.host and host.is_urgent(report.host):
        host.write(page, report.host)
    if report.out_of_memory:
        peaks.write_out_of_memory(page, report.out_of_memory)
    for number, leak in enumerate(report.leaks[:MOST_LEAKS], 1):
        parts = filter(None, [f"Leak {number} of {len(report.leaks)}", wording.where(leak, report)])
        _finding(page, leak, ", ".join(parts) + ": ", "bad")
    page.paragraph(wording.verdict(report), indent=0, style="title")
    if report.peak and not report.out_of_memory:
        page.paragraph(peaks.highest(report.peak), indent=0)
    is_explained = report.host and report.measured and host.is_notable(report.host)
    if report.host and not is_explained:
        page.paragraph(host.summary(report.host), indent=0)
    if report.caught:
        page.gap()
        page.paragraph(peaks.caught(report.caught), indent=0, style="title")
        if report.caught.largest and not report.out_of_memory:
            peaks.write_out_of_memory(page, report.caught.largest)
        elif report.caught.largest:
            page.paragraph(peaks.title(report.caught.largest))
    _growing(page, report)
    if report.host and is_explained and not host.is_urgent(report.host):
        host.write(page, report.host)
    _holders(page, report)
    if not report.holders or not all(process.finished for process in report.processes):
        _lines(page, "Live bytes by line", report.by_line)
    elif not report.leaks and report.measured is None:
        page.gap()
        _finding(page, wording.by_size_held(report.holders)[0], "Largest holder: ")
    page.gap()
    for note in report.notes:
        page.paragraph(f"Note: {note}.", indent=0, style="faint")
    return str(page)


def render_finding(finding: Finding, prefix: str = "", colour: bool = False) -> str:
    page = Page(colour)
    _finding(page, finding, prefix)
    return str(page)


def _finding(page: Page, finding: Finding, prefix: str, style: str = "title") -> None:
    told = finding.explanation
    page.line(
        (prefix, style),
        (wording.headline(finding), "title"),
    )
    page.gap()
    leads = ["  " + ("   " * min(at - 1, 12) + "└─ " if at else "") for at in range(len(told.hops))]
    names = [printable(name) for name, _ in told.hops]
    column = min(56, max((len(leads[at] + names[at]) for at in range(1, len(names))), default=0))
    for at, (lead, name, (_, what)) in enumerate(zip(leads, names, told.hops, strict=True)):
        marked = at == told.change_at and at > 0
        padding = " " * max(2, column + 2 - len(lead + name))
        page.line((lead, "faint"), (name, "name" if marked else ""), padding, (what, "faint"))
        if marked:
            page.line(" " * len(lead), ("~" * len(name), "name"))
    page.gap()
    page.table(wording.places(finding), right=())
    page.gap()
    page.paragraph(wording.why(finding))
    page.paragraph(told.cause)
    if told.fix:
        page.paragraph(f"Fix: {told.fix}", style="good")
    if told.fixed_line:
        page.line("      ", (told.fixed_line, "good"))
    page.paragraph(told.gradients)
    page.paragraph(wording.frees(finding))
    page.gap()


def _growing(page: Page, report: Report) -> None:
    if not report.growing:
        return
    page.gap()
    page.line(("Growing, but no leak", "title"))
    for each in report.growing[:MOST_GROWING]:
        path = " ".join(filter(None, [each.paths[0], wording.where(each, report)]))
        page.table(
            [[units.size(each.held_bytes).rjust(8), f"{path}: {wording.REASONS[each.reason_code]}"]]
        )
        if (told := each.explanation).fix:
            page.paragraph(f"{told.cause} Fix: {told.fix}", indent=12)
        elif each.reason_code == Reason.FILLS_BUFFER:
            page.paragraph(told.cause, indent=12)


def _holders(page: Page, report: Report) -> None:
    rows = []
    for holder in wording.by_size_held(report.holders)[:MOST_HOLDERS]:
        remarks = []
        if len(holder.paths) > 1:
            remarks.append(f"with {_first_of(holder.paths[1:])}")
        if holder.shared_bytes > holder.bytes and holder.shared_with:
            remarks.append(f"shared with {_first_of(holder.shared_with)}")
        remarks += filter(None, [wording.where(holder, report)])
        if holder.bound:
            remarks.append(f"at most {holder.bound:,} items")
        rows.append(
            [
                units.size(holder.bytes + holder.shared_bytes),
                holder.explanation.kind,
                holder.paths[0],
                "; ".join(remarks),
            ]
        )
    if rows:
        page.gap()
        page.line(("Largest holders", "title"))
        page.table(rows)


def _first_of(paths: list[str]) -> str:
    return paths[0] + (f" and {len(paths) - 1} more" if len(paths) > 1 else "")


def _lines(page: Page, title: str, lines: list[LineTotal]) -> None:
    if lines:
        page.gap()
        page.line((title, "title"))
        page.table(
            [
                [
                    units.size(row.bytes),
                    row.device,
                    location(row.file, row.line),
                    row.code,
                ]
                for row in lines[:MOST_LINES]
            ]
        )
