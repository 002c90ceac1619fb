"""Predicts the trace at any n from the traces at three. Each size is a polynomial in n."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Protocol

import numpy as np

from graphtrace.peak.blocks import NEVER
from graphtrace.scaling.trace import Trace
from graphtrace.snapshots.schema import Array

MOST_BLOCKS = 500_000  # of a predicted trace. Past that, neighbours count as one larger block.


class Polynomials:
    """Of degree two at most, through three points, and never falling past the last."""

    def __init__(self, ns: list[int], values: list[Array]) -> None:
        (a, b, c), (at_a, at_b, at_c) = ns, (each.astype(float) for each in values)
        self._b, self._c, self._last = b, c, at_c
        slope = (at_c - at_b) / (c - b)
        self._slope = np.maximum(slope, 0)
        bend = (slope - (at_b - at_a) / (b - a)) / (c - a)
        self._bend = np.where((at_b >= at_a) & (bend > 0), bend, 0)

    def __call__(self, n: int) -> Array:
        value = self._last + (n - self._c) * (self._slope + (n - self._b) * self._bend)
        return np.asarray(np.clip(np.rint(value), 0, 1 << 48), np.int64)


class Curve(Protocol):
    is_exact: bool  # its traces have the allocations of a real run, one for one

    def trace(self, n: int) -> Trace: ...

    def peak(self, n: int) -> int: ...


def through(traces: Mapping[int, Trace]) -> Curve:
    ns = sorted(traces)[-3:]
    chosen = [traces[n] for n in ns]
    common = min(_common_blocks(chosen[-1], each) for each in chosen)
    starts = [each.first(common) for each in chosen]
    # A loop over a dataset is longer at a small n, and has nothing new in its later turns.
    is_alike = all(
        np.isin(whole.site, start.site).all() and start.peak == whole.peak
        for start, whole in zip(starts, chosen, strict=True)
    )
    return BlockByBlock(ns, starts) if is_alike else SiteBySite(ns, chosen)


def _common_blocks(one: Trace, other: Trace) -> int:
    count = min(len(one.size), len(other.size))
    differs = (one.site[:count] != other.site[:count]) | (one.born[:count] != other.born[:count])
    return int(differs.argmax()) if differs.any() else count


class BlockByBlock:
    """Where every n makes the same allocations in the same order."""

    is_exact = True

    def __init__(self, ns: list[int], traces: list[Trace]) -> None:
        self._model, self._sizes = traces[-1], Polynomials(ns, [each.size for each in traces])

    def trace(self, n: int) -> Trace:
        return replace(self._model, size=self._sizes(n))

    def peak(self, n: int) -> int:
        return self.trace(n).peak


class SiteBySite:
    """Where n changes how many allocations there are, as the steps of an unrolled loop do."""

    is_exact = False

    def __init__(self, ns: list[int], traces: list[Trace]) -> None:
        self._model = traces[-1]
        sites, self._site_of = np.unique(self._model.site, return_inverse=True)
        seen = [_site_figures(each, sites) for each in traces]
        self._at_model = seen[-1]
        # A site that an earlier n lacks says nothing of how it grows.
        figures = [np.where(each > 0, each, seen[-1]) for each in seen]
        self._figures = Polynomials(ns, figures)

    def peak(self, n: int) -> int:
        return int(self._figures(n)[0].max())

    def trace(self, n: int) -> Trace:
        """Blocks that pile up are repeated, each beside itself."""
        model, site = self._model, self._site_of
        _, counts, sizes = np.maximum(self._figures(n), 1) / np.maximum(self._at_model, 1)
        counts /= max(counts[site].sum() / MOST_BLOCKS, 1)
        counts = np.maximum(counts, 1)
        # Whole copies, with the fractions carried from each block of a site to its next.
        by_site = np.argsort(site, kind="stable")
        rank = np.empty(len(site), np.int64)
        rank[by_site] = np.arange(len(site)) - np.searchsorted(site[by_site], site[by_site])
        copies = (np.ceil((rank + 1) * counts[site]) - np.ceil(rank * counts[site])).astype(int)
        each = np.repeat(np.arange(len(site)), copies)
        size = np.ceil(model.size * (sizes / counts)[site]).astype(np.int64)
        return Trace(size[each], model.born[each], model.died[each], model.site[each], model.steps)


def _site_figures(trace: Trace, sites: Array) -> Array:
    """For each site, the most of: all live bytes as it allocates, its own blocks, its own bytes."""
    found = np.zeros((3, len(sites)), np.int64)
    index = np.minimum(np.searchsorted(sites, trace.site), len(sites) - 1)
    is_known = sites[index] == trace.site
    np.maximum.at(found[0], index[is_known], trace.live[is_known])
    blocks = np.flatnonzero(is_known)
    times = np.concatenate([trace.born[blocks], np.minimum(trace.died[blocks], NEVER)])
    owners = np.tile(index[blocks], 2)
    order = np.lexsort((times, owners))  # each site's changes add up to nothing
    for row, amounts in ((1, np.ones(len(blocks), np.int64)), (2, trace.size[blocks])):
        np.maximum.at(found[row], owners[order], np.cumsum(np.append(amounts, -amounts)[order]))
    return found
