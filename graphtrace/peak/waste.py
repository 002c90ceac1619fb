"""Saved memory that a step could do without."""

from typing import Any

from graphtrace.model import units
from graphtrace.peak.replay import NEVER, Block
from graphtrace.peak.tables import BlockTables, totals

SMALLEST_WASTE = 0.02  # of the peak
FEWEST_REPEATS = 4


def find_waste(tables: BlockTables, saved: list[Block], peak: int) -> list[dict[str, Any]]:
    found = []

    def add(kind: str, row: dict[str, Any], size: int, message: str) -> None:
        if size >= max(SMALLEST_WASTE * peak, 1):
            place = {key: row[key] for key in ("file", "line", "code", "count")}
            found.append({"kind": kind, **place, "bytes": size, "message": message})

    # With the previous step's, which may still be there at the peak.
    for row in tables.rows([block for block in saved if not block.has_node and block.born >= 0]):
        is_random = any(word in (row["op"] or "") + row["code"] for word in ("dropout", "rand"))
        if row["count"] >= FEWEST_REPEATS and not is_random:
            each, share = row["bytes"] // row["count"], row["bytes_at_peak"] / peak
            portion = (
                f"most of the peak ({share:.0%})" if share > 0.5 else f"{share:.0%} of the peak"
            )
            message = (
                f"is rebuilt and saved {row['count']} times a step, {units.size(each)} each time: "
                f"{portion}. It needs no gradient, so if it is the same on each pass, build it "
                "once, before the loop."
            )
            add("rebuilt", row, row["bytes"] - each, message)

    slices = [b for b in saved if 2 * b.used < b.size and b.born >= tables.log.start]
    for row in totals(tables.rows(slices), "file", "line", "code"):
        whole = units.size(row["bytes"])
        message = f"is kept whole ({whole}), though only a slice of it is saved. clone() the slice."
        add("slice", row, row["bytes"], message)

    unused = [b for b in saved if b.released == NEVER and b.born >= tables.log.start]
    for row in totals(tables.rows(unused), "file", "line", "code")[:1]:
        size = sum(block.size for block in unused)
        message = (
            f"is the largest part of a graph that saves {units.size(size)} and is never "
            "backpropagated in this "
            "step. If no backward() follows, use torch.no_grad()."
        )
        add("unused_graph", row, size, message)
    return found
