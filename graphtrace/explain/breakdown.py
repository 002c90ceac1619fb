"""Live bytes by line and by module."""

from collections import Counter, defaultdict
from typing import Any

import numpy as np

from graphtrace.explain.origins import LAYER_NUMBER
from graphtrace.snapshots.heap import Heap
from graphtrace.snapshots.schema import PHASES, Array
from graphtrace.snapshots.sites import Sites
from graphtrace.source.sources import Sources

MOST_ROWS = 300


def by_line(
    sites: Sites, sizes: Array, sources: Sources, most: int = MOST_ROWS
) -> list[dict[str, Any]]:
    """`sizes` is by site. Largest first."""
    totals: dict[tuple[str, int, str], Counter[str | None]] = defaultdict(Counter)
    for site in np.flatnonzero(sizes).tolist():
        file, line, *_ = sites.origin(site) or ("", 0)
        totals[file, line, sites.strings[sites.rows.device[site]]][sites.op(site)] += int(
            sizes[site]
        )
    return [
        {
            "file": file,
            "line": line,
            "device": device,
            "bytes": ops.total(),
            "op": ops.most_common(1)[0][0],
            "code": sources.line(file, line),
        }
        for (file, line, device), ops in sorted(totals.items(), key=lambda e: -e[1].total())[:most]
    ]


def by_module(sites: Sites, sizes: Array) -> list[dict[str, Any]]:
    totals: Counter[str] = Counter()
    for site in np.flatnonzero(sizes).tolist():
        if module := sites.module(site):
            totals[module] += int(sizes[site])
    if len(totals) > MOST_ROWS:
        layers, totals = totals, Counter()
        for module, size in layers.items():
            totals[LAYER_NUMBER.sub("*", module)] += size
    return [{"module": module, "bytes": size} for module, size in totals.most_common(MOST_ROWS)]


def by_device_and_phase(sites: Sites) -> dict[str, dict[str, int]]:
    rows, found = sites.rows, defaultdict[str, Counter[str]](Counter)
    for device, phase, size in zip(
        rows.device.tolist(), rows.phase.tolist(), rows.live_bytes.tolist(), strict=True
    ):
        if size:
            found[sites.strings[device]][PHASES[phase]] += size
    return {device: dict(phases) for device, phases in found.items()}


def site_sizes(heap: Heap) -> Array:
    return np.bincount(heap.buffers.site + 1, heap.buffers.size, len(heap.site_rows.op) + 1)[1:]
