"""A file for PyTorch's memory viewer. The holder and the op appear as each block's top frames."""

import pickle
from typing import Any

import numpy as np

from graphtrace.explain.autograd import Tables


def render(tables: Tables) -> bytes:
    """Each device is one segment, its blocks laid end to end in the order that they were made."""
    heap, buffers = tables.heap, tables.heap.buffers
    groups = tables.diagnosis.holdings.ownership.group_of[buffers.vertex]
    _, examples, index = np.unique(groups.astype(np.int64) << 32 | buffers.site + 1, True, True)
    frames = [_frames(tables, int(row)) for row in examples]

    names = {heap.strings[each]: each for each in np.unique(buffers.device).tolist()}
    numbers = {name: int(name[5:]) for name in names if name.startswith("cuda:")}
    for name in sorted(names.keys() - numbers.keys()):  # the viewer knows only numbered devices
        numbers[name] = max(numbers.values(), default=-1) + 1

    segments: list[dict[str, Any]] = []
    traces: list[list[dict[str, Any]]] = [[] for _ in range(max(numbers.values(), default=0) + 1)]
    for name, number in numbers.items():
        rows = np.flatnonzero(buffers.device == names[name])
        rows = rows[np.argsort(buffers.clock[rows], kind="stable")]
        sizes, base = buffers.size[rows], (number + 1) << 44
        total, addresses = int(sizes.sum()), base + np.cumsum(sizes) - sizes
        laid_out = list(zip(addresses.tolist(), sizes.tolist(), index[rows].tolist(), strict=True))
        segments.append(
            {
                **{"device": number, "address": base, "stream": 0, "segment_type": "large"},
                **dict.fromkeys(
                    ("total_size", "allocated_size", "active_size", "requested_size"), total
                ),
                **{"segment_pool_id": (0, 0), "is_expandable": False, "frames": []},
                "blocks": [
                    {
                        "address": a,
                        "size": s,
                        "requested_size": s,
                        "state": "active_allocated",
                        "frames": frames[f],
                    }
                    for a, s, f in laid_out
                ],
            }
        )
        traces[number] = [
            {"action": "segment_alloc", "addr": base, "size": total, "stream": 0, "frames": []}
        ]
        traces[number] += [
            {"action": "alloc", "addr": a, "size": s, "stream": 0, "frames": frames[f]}
            for a, s, f in laid_out
        ]
    return pickle.dumps({"segments": segments, "device_traces": traces}, protocol=4)


def _frames(tables: Tables, row: int) -> list[dict[str, Any]]:
    heap = tables.heap
    site, holders = heap.buffers.site.item(row), tables.paths_to(heap.buffers.vertex.item(row))
    labels = [
        f"held by {', '.join(holders[:4])}",
        *filter(None, [site >= 0 and heap.sites.op(site)]),
    ]
    frames = [{"filename": "graphtrace", "line": 0, "name": label} for label in labels]
    return frames + [
        {"filename": f.file, "line": f.line, "name": f.function}
        for f in heap.sites.origin_stack(site)
    ]
