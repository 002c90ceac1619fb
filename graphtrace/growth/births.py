"""When a holder's buffers and nodes were made, and whether they were read again."""

from dataclasses import dataclass

import numpy as np

from graphtrace.explain.subject import Subject
from graphtrace.heap import graph
from graphtrace.model.evidence import Births, Reading
from graphtrace.model.paths import Link
from graphtrace.snapshots.heap import Moment
from graphtrace.snapshots.schema import Array

# Nodes that only gather what separate passes have computed.
GATHERING_NODES = ("Add", "Sub", "Mul", "Div", "Cat", "Stack", "CopySlices", "Mean", "Sum")


@dataclass
class Made:
    """Parallel columns, for the traced part of a holder."""

    clock: Array
    step: Array
    site: Array
    kind: Array  # things of one site and kind come one to a pass
    weight: Array

    def __len__(self) -> int:
        return len(self.clock)

    @property
    def main_site(self) -> int:
        sites, index = np.unique(self.site, return_inverse=True)
        return int(sites[np.bincount(index, self.weight).argmax()])

    @property
    def main_sites(self) -> Array:
        """Two lines often make equal shares, and either may come first in the next capture."""
        sites, index = np.unique(self.site, return_inverse=True)
        weights = np.bincount(index, self.weight)
        return np.asarray(sites[2 * weights >= weights.max(initial=0)])

    def passes(self, chosen: Array | slice = slice(None)) -> int:
        """How often the typical thing in it has been made."""
        keys = self.site[chosen].astype(np.int64) << 32 | self.kind[chosen]
        _, index, counts = np.unique(keys, return_inverse=True, return_counts=True)
        order = np.argsort(counts)
        shares = np.cumsum(np.bincount(index, self.weight[chosen])[order])
        return int(counts[order[np.searchsorted(shares, shares[-1] / 2)]])

    def births(self, moment: Moment, most_passes: int | None) -> Births:
        steps, clocks = graph.distinct(self.step), graph.distinct(self.clock)
        span = max(int(clocks[-1] - clocks[0]), 1)
        passes = min(self.passes(), most_passes or len(self))
        return Births(
            passes=passes,
            steps=min(len(steps), passes),
            step_span=int(steps[-1] - steps[0]) + 1,
            longest_step_gap=int(np.diff(steps).max(initial=0)),
            idle_steps=max((moment.step or 0) - int(steps[-1]), 0),
            passes_in_last_step=min(self.passes(self.step == steps[-1]), passes),
            longest_gap=int(np.diff(clocks).max(initial=0)) / span,
            idle=max(moment.clock - int(clocks[-1]), 0) / span,
        )

    def per_step(self) -> float | None:
        """Its weight for each whole step, over the later half of them."""
        steps = graph.distinct(self.step)
        if len(steps) < 3:
            return None
        first, last = steps[(len(steps) - 1) // 2], steps[-1]
        return float(self.weight[(self.step >= first) & (self.step < last)].sum() / (last - first))


def made_buffers(subject: Subject, since_clock: int) -> Made:
    buffers, rows = subject.heap.buffers, subject.heap.row[subject.buffers]
    rows = rows[(buffers.site[rows] >= 0) & (buffers.clock[rows] > since_clock)]
    columns = (buffers.clock, buffers.step, buffers.site, buffers.device, buffers.size)
    return Made(*(column[rows] for column in columns))


def traced_nodes(subject: Subject, since_clock: int) -> Array:
    nodes, rows = subject.heap.nodes, subject.op_rows
    return np.asarray(rows[(nodes.site[rows] >= 0) & (nodes.clock[rows] >= since_clock)])


def made_nodes(subject: Subject, rows: Array) -> Made:
    nodes = subject.heap.nodes
    kinds = subject.heap.vertices.type[nodes.vertex[rows]]
    return Made(nodes.clock[rows], nodes.step[rows], nodes.site[rows], kinds, np.ones(len(rows)))


def births_from_readings(readings: tuple[Reading, ...], passes: int) -> Births:
    """For memory with no tags: all that is known is which readings found more of it."""
    first = readings[0]
    grown = [
        now
        for before, now in zip(readings, readings[1:], strict=False)
        if now.cost > before.cost or now.nodes > before.nodes
    ]
    last = grown[-1] if grown else first
    span = max(last.step - first.step, 1)
    return Births(
        passes=passes,
        steps=max(min(passes, span), 1),
        step_span=span,
        longest_step_gap=span // max(passes, 1),
        idle_steps=readings[-1].step - last.step,
        passes_in_last_step=passes if last.step == first.step else passes // span,
        idle=(readings[-1].time - last.time) / max(last.time - first.time, 1e-3),
    )


def reads_of(subject: Subject) -> tuple[Array, Array]:
    """For each item that was read long after it was added: its age rank, and the count then."""
    buffers, rows = subject.heap.buffers, subject.heap.row[subject.buffers]
    rows = rows[buffers.clock[rows] > 0]
    # What the items share, such as a model's weights, is no item.
    _, site, counts = np.unique(buffers.site[rows], return_inverse=True, return_counts=True)
    rows = rows[counts[site] >= min(3, int(counts.max(initial=0)))]
    rows = rows[np.argsort(buffers.clock[rows])]
    count_then = np.searchsorted(buffers.clock[rows], buffers.read[rows], side="right")
    per_item = max(len(rows) // len(subject.holding.edges), 1) if subject.piles else 1
    rank = np.arange(len(rows))
    # The last few items are often read by the next pass, which says nothing of the older ones.
    is_old = count_then >= 2 * rank + 3 * per_item
    return rank[is_old] // per_item, count_then[is_old] / max(len(rows), 1)


def is_recurrent(subject: Subject) -> bool:
    """Whether most of its nodes stay joined once those that only gather results are taken out."""
    heap, tree = subject.heap, subject.tree
    nodes = heap.nodes.vertex[subject.op_rows]
    edges = tree.out_edges(nodes)
    edges = edges[(tree.link[edges] == Link.NEXT) & ~heap.is_accumulator[tree.target[edges]]]
    place = np.full(len(heap), -1)
    place[nodes] = np.arange(len(nodes))
    source, target = place[tree.source[edges]], place[tree.target[edges]]
    source, target = source[target >= 0], target[target >= 0]

    types, index = np.unique(heap.vertices.type[nodes], return_inverse=True)
    gathers = np.array([heap.strings[each].startswith(GATHERING_NODES) for each in types])[index]
    is_last = np.bincount(target, minlength=len(nodes)) == 0
    within = gathers[source] & gathers[target]
    starts = np.flatnonzero(is_last & gathers)
    left_out = graph.reachable(len(nodes), source[within], target[within], starts)
    left_out |= np.bincount(source, minlength=len(nodes)) == 0  # such as a weight's cached cast
    joins = ~left_out[source] & ~left_out[target]
    component = graph.components(len(nodes), source[joins], target[joins], "weak")[~left_out]
    return bool(len(component) and 2 * np.bincount(component).max() > len(component))
