"""The peak of one window, with some blocks living for another time, or at another size."""

from collections.abc import Iterable

import numpy as np

from graphtrace.peak.blocks import Block, Window

Changes = list[tuple[float, float]]  # at a position, to the bytes that are live


def lives(born: float, died: float, size: float) -> Changes:
    return [(born, size), (died, -size)] if born < died else []


def gone_from(block: Block, position: float, left: int = 0) -> Changes:
    return lives(position, block.died, left - block.size)


def without(blocks: Iterable[Block]) -> Changes:
    return [change for each in blocks for change in gone_from(each, each.born)]


class Levels:
    def __init__(self, blocks: Iterable[Block], window: Window) -> None:
        changes = [c for each in blocks for c in lives(each.born, each.died, each.size)]
        self._window, self._changes = window, np.array([(0, 0), *changes], float)

    def peak(self, changes: Changes) -> int:
        times, sizes = np.concatenate([self._changes, np.array([(0, 0), *changes], float)]).T
        times, index = np.unique(np.maximum(times, self._window.start), return_inverse=True)
        return int(np.cumsum(np.bincount(index, sizes))[times <= self._window.end].max())
