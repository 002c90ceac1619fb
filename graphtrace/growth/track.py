"""One growing holder, with the judge's latest word on it."""

from dataclasses import dataclass, replace

from graphtrace.growth.judge import judge, raises_alarm
from graphtrace.model.evidence import Evidence
from graphtrace.model.finding import Explanation, FindingRecord
from graphtrace.model.host import HOST
from graphtrace.model.paths import Hop, Link, Path
from graphtrace.model.verdict import Status


@dataclass
class Track:
    shapes: list[Path]
    sites: frozenset[int]  # for host memory, the address of its object
    evidence: Evidence
    finding: FindingRecord
    # Made at once, while its capture is at hand. Graphs may turn out to be a leak later.
    explanation: Explanation
    is_explained_as_leak: bool
    clock: int  # when it was last seen
    device: str
    cost_per_second: float
    middle_node: int = 0
    is_local: bool = False
    is_thread_local: bool = False
    clock_span: int = 0  # that its items were made over
    emptied_at_cost: int = 0
    is_present: bool = True
    is_lent: bool = False  # known only of a leak

    @property
    def status(self) -> Status:
        return self.finding.status

    @property
    def ends_unseen(self) -> bool:
        """No capture comes as a library's call returns. If nothing may empty it, that ended it."""
        return self.is_lent and not (self.evidence.data and self.evidence.data.may_be_used)

    @property
    def raises_alarm(self) -> bool:
        return raises_alarm(self.evidence)

    @property
    def has_steady_rate(self) -> bool:
        """What is replaced, or was made in one burst, says nothing of when memory will run out."""
        first, now = self.evidence.readings[0], self.evidence.readings[-1]
        was_seen_growing = self.finding.bytes_per_step is not None or first.cost < now.cost
        return was_seen_growing and not self.evidence.has_dropped_items

    def is_same(self, other: "Track") -> bool:
        """By its path, or by the line that made it: memory may pass from one name to another."""
        if (self.device == HOST) != (other.device == HOST):
            return False
        shares_line = bool(self.sites & other.sites) and self.clock != other.clock
        return shares_line or any(
            mine == theirs or (self.clock != other.clock and _are_nested(mine, theirs))
            for mine in self.shapes
            for theirs in other.shapes
        )

    def revise(self, evidence: Evidence) -> None:
        self.evidence, reason = evidence, judge(evidence)
        told = self.explanation
        if self.is_explained_as_leak and reason.status != Status.LEAK:
            told = replace(told, fix="", fixed_line=None, gradients="")
        self.finding = replace(self.finding, reason_code=reason, _explanation=told)


def _are_nested(*paths: Path) -> bool:
    """One leads into the other's items. A later capture may show which part of them grows."""
    outer, inner = sorted(paths, key=lambda each: len(each.hops))
    is_pile = outer.hops[-1:] == (Hop(Link.ITEM),)
    return is_pile and outer == Path(inner.root, inner.hops[: len(outer.hops)])
