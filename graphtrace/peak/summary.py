"""Finds the peak, and sorts what was live then into categories."""

from typing import Any

import numpy as np

from graphtrace.explain.diagnosis import Diagnosis
from graphtrace.peak.replay import NEVER, Block, Log, replay
from graphtrace.peak.tables import BlockTables, totals
from graphtrace.peak.waste import find_waste
from graphtrace.snapshots.heap import Heap
from graphtrace.snapshots.schema import Event

CATEGORIES = (
    "parameters",
    "gradients",
    "optimizer_state",
    "saved_activations",
    "temporaries",
    "other",
)


def explain_peak(log: Log, before: Heap, after: Diagnosis, device: str | None) -> dict[str, Any]:
    blocks = replay(log, before, after.heap)
    peaks = {
        name: _peak([b for b in blocks if b.device == name], log.start)
        for name in {b.device for b in blocks}
    }
    busy = {b.device for b in blocks if b.born >= log.start}
    if device is None:
        device = max(
            peaks, key=lambda name: (name in busy, name != "cpu", peaks[name]), default="cpu"
        )
    device = "cuda:0" if device == "cuda" else device
    if peaks and device not in peaks:
        raise ValueError(f"there is no memory on {device}, only on {', '.join(sorted(peaks))}")
    blocks = [block for block in blocks if block.device == device]
    peak, moment = peaks.get(device, (0, 0))

    def at_peak(block: Block) -> bool:
        return block.born <= moment < block.died

    def category(block: Block) -> str:
        if block.role:
            return block.role
        # An op allocates its result a moment before its node saves it.
        if block.saved < NEVER and moment < block.released:
            return "saved_activations"
        return "temporaries" if block.born >= log.start else "other"

    categories = dict.fromkeys(CATEGORIES, 0)
    for block in filter(at_peak, blocks):
        categories[category(block)] += block.size
    tables = BlockTables(log, after.heap, at_peak)
    saved = [block for block in blocks if block.saved < NEVER and not block.role]
    this_step = [block for block in saved if block.saved >= log.start]
    rows = tables.rows(saved)
    return {
        "device": device,
        "peak_bytes": peak,
        "start_bytes": sum(b.size for b in blocks if b.born < log.start),
        "end_bytes": sum(b.size for b in blocks if b.died == NEVER),
        "categories": categories,
        "saved_bytes": sum(b.size for b in this_step),
        "saved_bytes_left": sum(
            b.size for b in this_step if b.died == NEVER and b.released == NEVER
        ),
        "ran_backward": bool((log.events["kind"][log.start :] == Event.RAN).any()),
        "left_in": [
            h.paths[0]
            for h in after.holders[:8]
            if h.bytes and h.nodes and h.explanation.kind == "graph"
        ][:3],
        "saved": rows,
        "saved_by_line": totals(rows, "file", "line", "code"),
        "saved_by_module": totals(rows, "module"),
        "saved_by_op": totals(rows, "op"),
        "temporaries": tables.rows(
            [b for b in blocks if at_peak(b) and category(b) == "temporaries"]
        ),
        "waste": find_waste(tables, saved, peak),
    }


def _peak(blocks: list[Block], start: int) -> tuple[int, int]:
    """The most that was live, and the first position at which it was."""
    changes = sorted(
        [(max(b.born, start - 1), b.size) for b in blocks] + [(b.died, -b.size) for b in blocks]
    )
    levels = np.cumsum([change for _, change in changes])
    return int(levels.max()), changes[int(levels.argmax())][0]
