"""Explains an out-of-memory error: a leak, growth, one step that is too big, or fragmentation."""

from dataclasses import replace

from graphtrace.explain import breakdown
from graphtrace.growth.history import Track
from graphtrace.growth.judge import judge
from graphtrace.model.evidence import Fate
from graphtrace.model.messages import Failure, Room
from graphtrace.model.places import Place
from graphtrace.model.report import OutOfMemory, Shortage
from graphtrace.model.verdict import Reason, Status
from graphtrace.snapshots.heap import Heap

BLAMED_SHARE = 0.25
MOST_LINES = 10


def explain(heap: Heap, failure: Failure, room: Room | None, tracks: list[Track]) -> OutOfMemory:
    device = failure.device
    live = heap.bytes_by_device(heap.row[heap.buffers.vertex]).get(device, 0)
    unused = room.reserved - room.allocated if room else 0
    would_fit = unused >= failure.size > 0
    verdict, paths = Shortage.FRAGMENTATION if would_fit else Shortage.STEP, []

    # A leak's last request often fits in the scraps too, so those must be a large share.
    is_fragmented = would_fit and unused >= BLAMED_SHARE * (live + unused)
    reasons = [
        (each.finding, judge(replace(each.evidence, fate=Fate.LAST_SEEN)))
        for each in tracks
        if each.is_present and each.device == device and not is_fragmented
    ]
    for status, shortage in ((Status.GROWING, Shortage.GROWTH), (Status.LEAK, Shortage.LEAK)):
        blamed = [f for f, why in reasons if why.status == status and why != Reason.AWAITS_BACKWARD]
        if sum(each.held_bytes for each in blamed) >= max(
            BLAMED_SHARE * live, failure.size - unused, 1
        ):
            verdict, paths = shortage, [each.paths[0] for each in blamed]

    lines = breakdown.by_line(heap.sites, breakdown.site_sizes(heap), heap.sources)
    place = Place(failure.file, failure.line, heap.sources.line(failure.file, failure.line))
    return OutOfMemory(
        device,
        failure.size,
        live,
        unused,
        verdict,
        place if failure.file else None,
        [line for line in lines if line.device == device][:MOST_LINES],
        paths,
    )
