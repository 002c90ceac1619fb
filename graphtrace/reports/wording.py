"""The sentences that the text and HTML reports share."""

from typing import TYPE_CHECKING, Any

from graphtrace.model import units
from graphtrace.model.finding import Finding
from graphtrace.reports.style import location

if TYPE_CHECKING:
    from graphtrace.reports.report import Report

MOST_PATHS = 4


def listed(paths: list[str], quote: str = "`") -> str:
    names = [f"{quote}{path}{quote}" for path in paths[:MOST_PATHS]]
    if len(paths) > MOST_PATHS:
        names.append(f"{len(paths) - MOST_PATHS} more")
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def by_device(sizes: dict[str, int]) -> str:
    return ", ".join(f"{units.size(size)} on {device}" for device, size in sorted(sizes.items()))


def headline(finding: Finding) -> str:
    return f"{finding.paths[0]} {holds(finding)}"


def holds(finding: Finding) -> str:
    what = {"graph": "autograd graphs", "view": "buffers behind small views", "tensor": "tensors"}
    what["cycle"] = "itself"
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
        return f"holds {what[finding.kind]} ({held})"
    return f"holds {what[finding.kind]}, {rate} ({held})"


def on_ranks(ranks: list[int], everyone: list[int]) -> str:
    if ranks == everyone:
        return f"on all {len(ranks)} ranks"
    shown = listed(list(map(str, ranks)), quote="")
    return f"on rank {shown} only" if len(ranks) == 1 else f"on ranks {shown}"


def frees(finding: Finding) -> str:
    amount = units.size(finding.bytes) + (
        f" and {units.counted(finding.nodes, 'node')}" if finding.nodes else ""
    )
    action = (
        "Breaking the cycles" if finding.kind == "cycle" else f"Dropping {listed(finding.paths)}"
    )
    sentence = f"{action} frees {'' if finding.exact else 'at least '}{amount}."
    if finding.shared_bytes and finding.shared_with:
        others = listed(finding.shared_with)
        sentence += f" Another {units.size(finding.shared_bytes)} is also held by {others}."
    return sentence + time_left(finding)


def time_left(finding: Finding) -> str:
    if finding.seconds_left is None:
        return ""
    return f" At this rate, memory runs out in about {units.duration(finding.seconds_left)}."


def by_size_held(holders: list[Finding]) -> list[Finding]:
    return sorted(holders, key=lambda each: -each.bytes - each.shared_bytes)


def places(finding: Finding) -> list[list[str]]:
    """Rows of a verb, a location and the source there."""
    rows = []
    total = sum(origin["bytes"] for origin in finding.origins)
    for at, origin in enumerate(finding.origins[:3]):
        if not at or 4 * origin["bytes"] > total > 4096:
            rows.append(["allocated", *_place(origin)])
            if module := _module(origin["module_class"], origin["module"]):
                rows[-1][-1] += f"   (in {module})"
    for verb, place in (("saved", finding.saved_at), ("kept", finding.kept_at)):
        if place:
            rows.append([verb, *_place(place)])
    return rows


def _module(kind: str | None, path: str | None) -> str | None:
    if path in (None, "*", kind):
        return kind
    assert path
    path = f"layer {path}" if path[0].isdigit() else path
    return f"{path}: {kind}" if kind else path


def _place(place: dict[str, Any]) -> list[str]:
    return [location(place["file"], place["line"]), place["code"]]


def verdict(report: "Report") -> str:
    live = by_device(report.live_bytes) or "nothing"
    if report.measured is None:
        return f"Live tensor memory: {live}."
    found = units.counted(len(report.leaks), "leak") if report.leaks else "No leak"
    return f"{found} found over {report.measured}. Live tensor memory: {live}."


def out_of_memory(facts: dict[str, Any]) -> tuple[str, str]:
    """A title, and the verdict."""
    title = f"Out of memory on {facts['device']}"
    if facts["requested"]:
        title += (
            f", asking for {units.size(facts['requested'])} with {units.size(facts['live'])} live"
        )
    if "rank" in facts:
        title += f" (rank {facts['rank']})"
    if place := facts["failed_at"]:
        title += f", at {location(place['file'], place['line'])}"
    verdicts = {
        "leak": "Verdict: a leak. Memory from earlier steps piled up until none was left.",
        "step": "Verdict: no leak, but one step that is too big. Try a smaller batch, activation "
        "checkpointing or mixed precision, starting from its largest lines.",
        "fragmentation": f"Verdict: fragmentation. The allocator has {units.size(facts['unused'])} "
        "free, but in pieces that are too small. "
        "Try PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True.",
    }
    return title, verdicts[facts["verdict"]]
