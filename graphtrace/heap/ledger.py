"""What each pattern held at one moment, and how that changed from capture to capture."""

from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property
from typing import NamedTuple

from graphtrace.heap.host import HostLedger
from graphtrace.heap.patterns import RESTART, Patterns
from graphtrace.model.paths import Path
from graphtrace.snapshots.schema import Kind

SMALLEST_GROWTH = 1024


class Amount(NamedTuple):
    bytes: int = 0
    cost: int = 0
    nodes: int = 0
    items: int = 0


def total(amounts: Iterable[Amount]) -> Amount:
    return Amount(*map(sum, zip(*amounts, strict=True)))


class Ledger:
    """Small enough to keep for the life of a job, unlike the capture that it sums up."""

    def __init__(self, patterns: Patterns, host: HostLedger | None) -> None:
        moment, self.host = patterns.heap.moment, host
        self.step, self.time, self.clock = moment.step or 0, moment.time, moment.clock
        self.amounts: dict[Path, Amount] = {}
        for each in patterns.all:
            # A variable's cell has the same bytes as its value.
            is_variable = each.link == RESTART and patterns.kind_of(each) == Kind.CELL
            if each.weight and each.parent and not is_variable:
                amount = Amount(each.bytes, each.cost, each.nodes, each.count)
                known = self.amounts.get(each.path)
                self.amounts[each.path] = total([known, amount]) if known else amount

    def amount(self, path: Path) -> Amount:
        """A wildcard also matches the few keys or names that came before there were many."""
        alike = self._by_shape.get(path.general, ())
        return total(self.amounts[each] for each in alike if path.covers(each))

    @cached_property
    def _by_shape(self) -> dict[Path, list[Path]]:
        shapes = defaultdict(list)
        for path in self.amounts:
            shapes[path.general].append(path)
        return shapes


class Growth:
    """Ledgers in order, the last being that of the snapshot under analysis."""

    def __init__(self, ledgers: list[Ledger]) -> None:
        self.ledgers = ledgers
        self._series: dict[Path, list[Amount]] = {}

    def series(self, paths: Iterable[Path]) -> list[Amount]:
        unique = set(paths)
        for path in unique - self._series.keys():
            self._series[path] = [ledger.amount(path) for ledger in self.ledgers]
        return list(map(total, zip(*(self._series[path] for path in unique), strict=True)))

    def is_new(self, *paths: Path) -> bool:
        return not any(amount.items for amount in self.series(paths)[:-1])

    def grows(self, *paths: Path) -> bool:
        return self._before_growth(paths) is not None

    def multiplies(self, path: Path) -> bool:
        before = self._before_growth([path])
        return before is not None and self.series([path])[-1].items > before.items

    def _before_growth(self, paths: Iterable[Path]) -> Amount | None:
        """The latest amount that was clearly smaller, or else the least of those that were."""
        *earlier, now = self.series(paths)
        smaller = [
            each
            for each in earlier
            if each.items and (each.nodes < now.nodes or each.cost + SMALLEST_GROWTH <= now.cost)
        ]
        clear = [each for each in smaller if 16 * each.cost <= 15 * now.cost]
        return clear[-1] if clear else min(smaller, key=lambda each: each.cost, default=None)
