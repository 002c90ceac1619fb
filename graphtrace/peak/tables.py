"""Blocks by line, op and module."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable
from typing import Any

from graphtrace.explain.origins import LAYER_NUMBER
from graphtrace.peak.replay import NEVER, Block, Log
from graphtrace.snapshots.heap import Heap


class BlockTables:
    def __init__(self, log: Log, heap: Heap, at_peak: Callable[[Block], bool]) -> None:
        self.log, self.sites, self.sources, self.at_peak = log, log.sites, heap.sources, at_peak

    def rows(self, blocks: list[Block]) -> list[dict[str, Any]]:
        """By line, op, module, shape and dtype. `count` and `bytes` are for one step."""
        groups: dict[Hashable, list[Block]] = defaultdict(list)
        for block in blocks:
            groups[block.site, block.saver, block.shape, block.dtype].append(block)
        rows: dict[Hashable, dict[str, Any]] = {}
        for group in groups.values():
            key = self._describe(group[0])
            row = rows.setdefault(repr(key), key | {"count": 0, "bytes": 0, "bytes_at_peak": 0})
            this_step = [
                b for b in group if (b.saved if b.saved < NEVER else b.born) >= self.log.start
            ]
            row["count"] += len(this_step)
            row["bytes"] += sum(block.size for block in this_step)
            row["bytes_at_peak"] += sum(block.size for block in group if self.at_peak(block))
        return sorted(rows.values(), key=lambda row: (-row["bytes"], -row["bytes_at_peak"]))

    def _describe(self, block: Block) -> dict[str, Any]:
        sites, site = self.sites, block.site if block.site >= 0 else block.saver
        file, line, *_ = sites.origin(site) or ("", 0)
        saver, shape = sites.origin(block.saver), sites.strings[block.shape]
        return {
            "file": file,
            "line": line,
            "code": self.sources.line(file, line),
            "op": sites.op(block.site) if block.site >= 0 else None,
            "module": sites.module(site) if site >= 0 else None,
            "shape": [int(n) for n in shape.split(",") if n]
            if block.dtype and shape != "?"
            else None,
            "dtype": sites.strings[block.dtype] or None,
            "saved_at": saver and {"file": saver.file, "line": saver.line},
        }


def totals(rows: list[dict[str, Any]], *keys: str) -> list[dict[str, Any]]:
    sums: dict[tuple[Any, ...], Counter[str]] = defaultdict(Counter)
    for row in rows:
        sums[tuple(row[key] for key in keys)].update(
            {n: row[n] for n in ("count", "bytes", "bytes_at_peak")}
        )
    found = [dict(zip(keys, values, strict=True)) | dict(totals) for values, totals in sums.items()]
    return sorted(found, key=lambda row: -row["bytes"])


def fold_layers(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Rows by module, with the layers of one stack taken together."""
    names = [row["module"] or "" for row in rows]
    families = Counter(LAYER_NUMBER.sub("*", name) for name in names)

    def folded(name: str) -> str:
        family = LAYER_NUMBER.sub("*", name)
        return family if families[family] > 1 and family != "*" else name

    return totals([row | {"module": folded(row["module"] or "")} for row in rows], "module")
