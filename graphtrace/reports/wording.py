"""The sentences that the text and HTML reports share."""

from typing import Any

from graphtrace.model import units
from graphtrace.model.finding import FindingRecord as Finding
from graphtrace.model.host import Cause
from graphtrace.model.places import Place, location
from graphtrace.model.report import ReportRecord
from graphtrace.model.verdict import Reason, Status
from graphtrace.reports import host

Report = ReportRecord[Any]
REASONS = {
    Reason.GRAPHS_PILE_UP: "its autograd graphs pile up from pass to pass",
    Reason.GRAPHS_UNUSED: "its autograd graphs pile up, and no backward pass uses them",
    Reason.NEVER_USED_AGAIN: "it grows steadily, and nothing was seen to use its old items",
    Reason.PINS_BUFFERS: "it grows, and its items keep buffers that are mostly unused",
    Reason.UNREACHABLE: "it grows, no name leads to it, and the collector will not free it",
    Reason.HAS_BECOME_LARGE: "it grows now and then, and has become large",
    Reason.NATIVE_LEAK: "it grows at an even rate, and has become large",
    Reason.GREW: "it grew through the whole measured span",
    Reason.READ_AGAIN: "its old items are read again",
    Reason.EMPTIED: "it is emptied from time to time",
    Reason.ENDS_IN_RESULT: "it ends in one result",
    Reason.BOUNDED: "it has a bound",
    Reason.OCCASIONAL: "it grows only now and then, and is not large",
    Reason.GREW_ONCE: "it is new or larger, but was not added to again and again",
    Reason.SLOW: "it grows by only a few numbers at a time",
    Reason.AWAITS_BACKWARD: "its graphs may be waiting for one backward pass",
    Reason.AWAITS_COLLECTOR: "it is garbage that waits for the collector",
    Reason.LIBRARY_AT_WORK: "a running call is still gathering it",
    Reason.FILLS_BUFFER: "it fills a buffer that was made in advance",
    Reason.FILE_PAGES: "it is the pages of a mapped file",
    Reason.COPIED_BY_WORKERS: "forked workers copy it as they read it, up to its own size each",
    Reason.NATIVE_GROWTH: "nothing shows whether native code still needs it",
    Reason.NO_GROWTH: "it was not seen to grow",
    Reason.STOPPED: "it has stopped growing",
    Reason.ONE_PASS: "it is the graph of one pass",
    Reason.SCRATCH: "it is torch's own working memory",
}
KINDS = {"graph": "autograd graphs", "view": "buffers behind small views", "tensor": "tensors"}
KINDS |= {"cycle": "itself", **{e.value: label for e, label in host.LABELS.items()}}
KINDS |= {Cause.NATIVE.value: "memory"}
MOST_PATHS, MOST_PATHS_TO_DROP = 4, 16


def listed(paths: list[str], quote: str = "`", most: int = MOST_PATHS) -> str:
    names = [f"{quote}{path}{quote}" for path in paths[:most]]
    if len(paths) > most:
        names.append(f"{len(paths) - most} more")
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def by_device(sizes: dict[str, int]) -> str:
    return ", ".join(f"{units.size(size)} on {device}" for device, size in sorted(sizes.items()))


def headline(finding: Finding) -> str:
    return f"{finding.paths[0]} {holds(finding)}"


def holds(finding: Finding) -> str:
    what = KINDS[finding.explanation.kind]
    held = by_device(finding.bytes_by_device) or units.counted(finding.nodes, "node")
    if finding.shared_bytes > finding.bytes:
        held = f"{units.size(finding.bytes + finding.shared_bytes)}, shared"
    if finding.bytes_per_step is not None:
        nodes = units.counted(finding.nodes_per_step, "node") if finding.nodes_per_step else ""
        size = units.size(finding.bytes_per_step) if finding.bytes_per_step or not nodes else ""
        rate = f"growing by {' and '.join(filter(None, [size, nodes]))} a step"
    elif finding.bytes_per_second is not None:
        size = units.size(finding.bytes_per_second)
        rate = f"growing by {size} a second" if finding.bytes_per_second else "growing by nodes"
    else:
        return f"holds {what} ({held})"
    return f"holds {what}, {rate} ({held})"


def where(finding: Finding, report: Report) -> str:
    """In which of several processes; nothing if there is only one."""
    everyone, names = [each.name for each in report.processes], finding.processes
    if not names or len(everyone) < 2:
        return ""
    ranks = finding.ranks or []
    if names != [f"rank {rank}" for rank in ranks]:
        return f"in {listed(names, quote='')}"
    if ranks == sorted({each.rank for each in report.processes}):
        return f"on all {len(ranks)} ranks"
    shown = listed(list(map(str, ranks)), quote="")
    return f"on rank {shown} only" if len(ranks) == 1 else f"on ranks {shown}"


def why(finding: Finding) -> str:
    if finding.reason_code == Reason.NO_GROWTH:
        return ""
    began = f" It began at step {finding.began_at_step:,}." if finding.began_at_step else ""
    verdict = "a leak" if finding.status == Status.LEAK else "no leak"
    return f"This is {verdict}: {REASONS[finding.reason_code]}.{began}"


def frees(finding: Finding) -> str:
    amounts = [units.size(finding.bytes)] * bool(finding.bytes)
    amounts += [units.counted(finding.nodes, "node")] * bool(finding.nodes)
    action = (
        "Breaking the cycles"
        if finding.explanation.kind == "cycle"
        else f"Dropping {listed(finding.paths, most=MOST_PATHS_TO_DROP)}"
    )
    sentences = []
    if amounts and finding.explanation.kind not in (Cause.NATIVE, Cause.COPY_ON_WRITE):
        sentences.append(
            f"{action} frees {'' if finding.exact else 'at least '}{' and '.join(amounts)}."
        )
    if finding.shared_bytes and finding.shared_with:
        size, others = units.size(finding.shared_bytes), listed(finding.shared_with)
        sentences.append(f"{'Another' if amounts else 'Its'} {size} is also held by {others}.")
    return (" ".join(sentences) + time_left(finding)).strip()


def time_left(finding: Finding) -> str:
    if finding.seconds_left is None:
        return ""
    return f" At this rate, memory runs out in about {units.duration(finding.seconds_left)}."


def by_size_held(holders: list[Finding]) -> list[Finding]:
    return sorted(holders, key=lambda each: -each.held_bytes)


def places(finding: Finding) -> list[list[str]]:
    """Rows of a verb, a location and the source there."""
    rows, told = [], finding.explanation
    total = sum(origin.bytes for origin in told.origins)
    for at, origin in enumerate(told.origins[:3]):
        if not at or 4 * origin.bytes > total > 4096:
            rows.append(["allocated", *_place(origin)])
            if module := _module(origin.module_class, origin.module):
                rows[-1][-1] += f"   (in {module})"
    for verb, place in (("saved", told.saved_at), ("kept", told.kept_at)):
        if place:
            rows.append([verb, *_place(place)])
    return rows


def _module(kind: str | None, path: str | None) -> str | None:
    if path in (None, "*", kind):
        return kind
    assert path
    path = f"layer {path}" if path[0].isdigit() else path
    return f"{path}: {kind}" if kind else path


def _place(place: Place) -> list[str]:
    return [location(place.file, place.line), place.code]


def unwatched(report: Report) -> list[str]:
    return [f"Not watched: {each}." for each in report.unwatched]


def verdict(report: Report) -> str:
    live = f"Live tensor memory: {by_device(report.live_bytes) or 'nothing'}."
    if report.measured is None:
        return live
    found = units.counted(len(report.leaks), "leak") if report.leaks else "No leak"
    seen = ", in what was watched" if report.unwatched else ""
    ignored = f" Ignored: {units.counted(report.ignored, 'finding')}." if report.ignored else ""
    return f"{found} found over {report.measured}{seen}.{ignored} {live}"


def alarm(finding: Finding) -> str:
    """One line, for a job that is still running."""
    why_not = "" if finding.status == Status.LEAK else f" {why(finding)}"
    return f"{headline(finding)}.{why_not}{time_left(finding)}"
