"""Blocks by line, op and module."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable
from typing import Any

from graphtrace.explain.origins import LAYER_NUMBER
from graphtrace.model.peak import Tensors
from graphtrace.model.places import Place
from graphtrace.peak.blocks import Block, Save, Window
from graphtrace.snapshots.peaks import spot_at
from graphtrace.snapshots.sites import Sites
from graphtrace.source.sources import Sources


class BlockTables:
    def __init__(self, sites: Sites, sources: Sources, window: Window, peak_at: int) -> None:
        self.sites, self.sources, self.window, self.peak_at = sites, sources, window, peak_at

    def is_at_peak(self, block: Block) -> bool:
        return block.born <= self.peak_at < block.died

    def save_of(self, block: Block) -> Save | None:
        """In this window, or else in one before it."""
        earlier = block.save if block.save and block.save.at < self.window.start else None
        return self.window.saves.get(block, earlier)

    def grouped(self, blocks: Iterable[Block]) -> list[tuple[Tensors, list[Block]]]:
        """By line, op, module, shape and dtype, largest first."""
        alike: dict[Hashable, list[Block]] = defaultdict(list)
        for block in blocks:
            save = self.save_of(block)
            alike[block.site, save and (save.site, save.shape, save.dtype)].append(block)
        rows: dict[str, tuple[Tensors, list[Block]]] = {}
        for group in alike.values():
            described = self._describe(group[0])
            row, members = rows.setdefault(repr(described), (described, []))
            members += group
            now = [b for b in group if b in self.window.saves or b.born > self.window.start]
            row.count += len(now)
            row.bytes += sum(block.size for block in now)
            row.bytes_at_peak += sum(block.size for block in group if self.is_at_peak(block))
        return sorted(rows.values(), key=lambda each: (-each[0].bytes, -each[0].bytes_at_peak))

    def rows(self, blocks: Iterable[Block]) -> list[Tensors]:
        return [row for row, _ in self.grouped(blocks)]

    def _describe(self, block: Block) -> Tensors:
        sites, save = self.sites, self.save_of(block)
        site = block.site if block.site >= 0 or not save else save.site
        saver, shape = save and sites.origin(save.site), sites.strings[save.shape] if save else "?"
        return Tensors(
            **vars(spot_at(sites, site, self.sources)),
            module_class=sites.module_class(site) if site >= 0 else None,
            op=sites.op(block.site) if block.site >= 0 else None,
            shape=None if shape == "?" else [int(n) for n in shape.split(",") if n],
            dtype=sites.strings[save.dtype] if save else None,
            saved_at=Place(saver.file, saver.line, self.sources.line(*saver[:2]))
            if saver
            else None,
        )


def totals(rows: Iterable[Any], *keys: str) -> list[dict[str, Any]]:
    """Rows for a table whose columns depend on `keys`."""
    sums: dict[tuple[Any, ...], Counter[str]] = defaultdict(Counter)
    for row in rows:
        sums[tuple(row[key] for key in keys)].update(
            {n: row[n] for n in ("count", "bytes", "bytes_at_peak")}
        )
    found = [dict(zip(keys, values, strict=True)) | dict(totals) for values, totals in sums.items()]
    return sorted(found, key=lambda row: -row["bytes"])


def layers_together(rows: Iterable[Tensors]) -> list[Tensors]:
    """Rows of one shape and line are joined across the layers of a stack. Largest first."""
    joined: dict[str, Tensors] = {}
    for row in rows:
        family = LAYER_NUMBER.sub("*", row.module or "")
        key = repr((row.file, row.line, row.library, row.op, family, row.shape, row.dtype))
        if known := joined.get(key):
            known.module = known.module if known.module == row.module else family
            known.count += row.count
            known.bytes += row.bytes
            known.bytes_at_peak += row.bytes_at_peak
        else:
            joined[key] = Tensors(**vars(row))
    return sorted(joined.values(), key=lambda row: (-row.bytes, -row.bytes_at_peak))


def fold_layers(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Rows by module, with the layers of one stack taken together."""
    names = [row["module"] or "" for row in rows]
    families = Counter(LAYER_NUMBER.sub("*", name) for name in names)

    def folded(name: str) -> str:
        family = LAYER_NUMBER.sub("*", name)
        return family if families[family] > 1 and family != "*" else name

    return totals([row | {"module": folded(row["module"] or "")} for row in rows], "module")
