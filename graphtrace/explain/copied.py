"""Which of a parent's objects its forked workers copy, by reading them."""

from dataclasses import replace

from graphtrace.explain.host import HostSubject
from graphtrace.heap.host import HostHolders
from graphtrace.host.tree import Copied
from graphtrace.model.authors import Author
from graphtrace.model.finding import FindingRecord
from graphtrace.model.host import HOST, Cause
from graphtrace.model.verdict import Reason

# What a child copies of the interpreter's own pages, whatever it reads.
ALWAYS_COPIED, SMALLEST_COPIED = 16 << 20, 16 << 20
MOST_BLAMED = 2


def candidates(holders: HostHolders) -> list[FindingRecord]:
    """A dataset's large sets of objects, or else the user's. `bytes` is the size of one copy."""
    datasets = [each for each in holders.all if holders.sizes.is_dataset[each.vertex]]
    found = holders.largest(Cause.OBJECTS, datasets) if datasets else []
    subjects = [HostSubject(holders, each, piles=False) for each in found] or [
        subject
        for each in holders.largest(Cause.OBJECTS)
        if (subject := HostSubject(holders, each, piles=False)).root_author == Author.USER
    ]
    return [
        each.finding(Reason.COPIED_BY_WORKERS, each.holder.by_cause[Cause.OBJECTS])
        for each in subjects[:MOST_BLAMED]
    ]


def blamed(found: list[FindingRecord], copied: Copied) -> list[FindingRecord]:
    """The candidates, each with its part of what was copied, unless that is little."""
    most = sum(each.bytes for each in found)
    total = min(copied.bytes - ALWAYS_COPIED * copied.children, most * copied.children)
    return [
        replace(each, bytes=size, bytes_by_device={HOST: size})
        for each in found
        if (size := total * each.bytes // most) >= SMALLEST_COPIED
    ]
