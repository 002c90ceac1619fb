"""What one device's peak would be under any set of changes, from the few moments that decide it."""

from collections.abc import Collection, Hashable
from dataclasses import dataclass

from graphtrace.peak.blocks import Block, Cause, Ways


@dataclass(frozen=True, eq=False)
class Moment:
    live: int
    freeable: dict[Ways, int]

    def live_under(self, causes: Collection[Cause]) -> int:
        freed = (
            size
            for ways, size in self.freeable.items()
            if any(all(cause in causes for cause in way) for way in ways)
        )
        return self.live - sum(freed)


class Outlook:
    """For each stack of the user's lines, keeps the moment that is highest as it is, without what
    variables pin, and without all that could go. So its size depends on the code, and not the run.
    """

    def __init__(self) -> None:
        self._freeable: dict[Ways, int] = {}
        self._by_variables = self._by_any = 0
        self._highest: dict[Hashable, list[tuple[int, Moment | None]]] = {}

    def add_way(self, block: Block, way: frozenset[Cause]) -> None:
        if not any(known <= way for known in block.ways):
            self.remove(block)
            block.ways |= {way}
            self._count(block, block.size)

    def remove(self, block: Block) -> None:
        if block.ways:
            self._count(block, -block.size)

    def _count(self, block: Block, size: int) -> None:
        if total := self._freeable.pop(block.ways, 0) + size:
            self._freeable[block.ways] = total
        self._by_any += size
        if any(not isinstance(next(iter(way)), int) for way in block.ways):
            self._by_variables += size

    def note(self, place: Hashable, live: int) -> None:
        """Call it at each local maximum."""
        highest, moment = self._highest.get(place), None
        if highest is None:
            highest = self._highest[place] = [(-1, None)] * 3
        for at, level in enumerate((live, live - self._by_variables, live - self._by_any)):
            if level > highest[at][0]:
                moment = moment or Moment(live, dict(self._freeable))
                highest[at] = level, moment

    def forget_moments(self) -> None:
        self._highest.clear()

    def moments(self) -> list[Moment]:
        found = (moment for each in self._highest.values() for _, moment in each if moment)
        return list(dict.fromkeys(found))
