"""What each pattern held at one moment, and how that changed from capture to capture."""

import re
from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

from graphtrace.heap.paths import ANY_ITEM, DIGITS
from graphtrace.heap.patterns import Patterns
from graphtrace.snapshots.schema import Kind

SMALLEST_LEAK = 1024  # bytes a step
KEY = r"""\[(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|\*)\]"""


class Amount(NamedTuple):
    bytes: int = 0
    nodes: int = 0
    items: int = 0


def total(amounts: Iterable[Amount]) -> Amount:
    return Amount(*map(sum, zip(*amounts, strict=True)))


class Ledger:
    """Small enough to keep for the life of a job, unlike the capture that it sums up."""

    def __init__(self, patterns: Patterns) -> None:
        moment = patterns.heap.moment
        self.step, self.time, self.clock = moment.step, moment.time, moment.clock
        self.last_backward = moment.last_backward
        self.amounts: dict[str, Amount] = {}
        for each in patterns.all:
            # A cell has the same text as its value, and the same bytes.
            if each.weight and each.parent and patterns.kind_of(each) != Kind.CELL:
                amount = Amount(each.bytes, each.nodes, each.count)
                known = self.amounts.get(each.text)
                self.amounts[each.text] = total([known, amount]) if known else amount

    def amount(self, text: str) -> Amount:
        """A wildcard also matches the few keys or names that came before there were many."""
        if "*" not in text:
            return self.amounts.get(text, Amount())
        wildcard = re.escape(text).replace(re.escape(ANY_ITEM), KEY.replace(r"\*", "[*]"))
        matches = re.compile(wildcard.replace(r"\*", r"(?:\d+|[*])")).fullmatch
        return total(self.amounts[each] for each in self._by_shape[_shape(text)] if matches(each))

    @cached_property
    def _by_shape(self) -> dict[str, list[str]]:
        shapes = defaultdict(list)
        for text in self.amounts:
            shapes[_shape(text)].append(text)
        return shapes


def _shape(text: str) -> str:
    return DIGITS.sub("*", re.sub(KEY, ANY_ITEM, text))


class Growth:
    """Ledgers in order, the last being that of the snapshot under analysis."""

    def __init__(self, ledgers: list[Ledger]) -> None:
        self.ledgers = ledgers
        gaps = [(later.step or 0) - (earlier.step or 0) for earlier, later in pairwise(ledgers)]
        self.has_steps = min(gaps) > 0
        self._gaps = gaps if self.has_steps else [1] * len(gaps)

    def series(self, texts: Iterable[str]) -> list[Amount]:
        unique = set(texts)
        return [total(ledger.amount(text) for text in unique) for ledger in self.ledgers]

    def grows(self, *texts: str) -> bool:
        """Through every interval, by nodes or by enough bytes."""
        return all(
            later.nodes > earlier.nodes or later.bytes - earlier.bytes >= SMALLEST_LEAK * gap
            for (earlier, later), gap in zip(pairwise(self.series(texts)), self._gaps, strict=True)
        )

    def multiplies(self, text: str) -> bool:
        return all(later.items > earlier.items for earlier, later in pairwise(self.series([text])))
