"""Live bytes by line and by module."""

from collections import Counter, defaultdict

import numpy as np

from graphtrace.explain.origins import LAYER_NUMBER
from graphtrace.model.places import LineTotal, ModuleTotal
from graphtrace.snapshots.heap import Heap
from graphtrace.snapshots.schema import Array
from graphtrace.snapshots.sites import Sites
from graphtrace.source.sources import Sources

MOST_ROWS = 300


def by_line(sites: Sites, sizes: Array, sources: Sources, most: int = MOST_ROWS) -> list[LineTotal]:
    """`sizes` is by site. Largest first."""
    totals: dict[tuple[str, int, str], Counter[str | None]] = defaultdict(Counter)
    for site in np.flatnonzero(sizes).tolist():
        file, line, *_ = sites.origin(site) or ("", 0)
        totals[file, line, sites.strings[sites.rows.device[site]]][sites.op(site)] += int(
            sizes[site]
        )
    return [
        LineTotal(
            file, line, sources.line(file, line), device, ops.total(), ops.most_common(1)[0][0]
        )
        for (file, line, device), ops in sorted(totals.items(), key=lambda e: -e[1].total())[:most]
    ]


def by_module(sites: Sites, sizes: Array) -> list[ModuleTotal]:
    totals, kinds = Counter[str](), dict[str, str]()
    for site in np.flatnonzero(sizes).tolist():
        if module := sites.module(site):
            totals[module] += int(sizes[site])
            kinds[module] = kinds[LAYER_NUMBER.sub("*", module)] = sites.module_class(site) or ""
    if len(totals) > MOST_ROWS:
        layers, totals = totals, Counter()
        for module, size in layers.items():
            totals[LAYER_NUMBER.sub("*", module)] += size
    return [
        ModuleTotal(module, size, kinds[module]) for module, size in totals.most_common(MOST_ROWS)
    ]


def site_sizes(heap: Heap) -> Array:
    return np.bincount(heap.buffers.site + 1, heap.buffers.size, len(heap.site_rows.op) + 1)[1:]
