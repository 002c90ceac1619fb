"""Replays a step's allocations, and says what its peak was made of."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphtrace import units
from graphtrace.analysis import graph
from graphtrace.analysis.diagnosis import Diagnosis
from graphtrace.analysis.origins import LAYER_NUMBER
from graphtrace.snapshots.heap import Heap
from graphtrace.snapshots.schema import Array, Event, Flag, Kind, Link
from graphtrace.snapshots.sites import Sites

CATEGORIES = (
    "parameters",
    "gradients",
    "optimizer_state",
    "saved_activations",
    "temporaries",
    "other",
)
NEVER = 1 << 62
SMALLEST_WASTE = 0.02  # of the peak
FEWEST_REPEATS = 4


@dataclass
class Log:
    events: dict[str, Array]
    devices: dict[int, str]
    sites: Sites
    start: int  # where the step begins


@dataclass(slots=True, eq=False)
class Block:
    size: int
    device: str
    site: int = -1
    has_node: bool = True
    born: int = -1  # positions in the log
    died: int = NEVER
    role: str = ""
    saved: int = NEVER
    saver: int = -1  # the site of the first node to save it
    shape: int = 0
    dtype: int = 0
    used: int = 0
    nodes: tuple[int, ...] = ()
    released: int = NEVER  # when backward had run all the nodes that saved it


def explain_peak(log: Log, before: Heap, after: Diagnosis, device: str | None) -> dict[str, Any]:
    blocks = _replay(log, before, after.heap)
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
    tables = Tables(log, after.heap, at_peak)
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
            h.paths[0] for h in after.holders[:8] if h.bytes and h.nodes and h.kind == "graph"
        ][:3],
        "saved": rows,
        "saved_by_line": _totals(rows, "file", "line", "code"),
        "saved_by_module": _totals(rows, "module"),
        "saved_by_op": _totals(rows, "op"),
        "temporaries": tables.rows(
            [b for b in blocks if at_peak(b) and category(b) == "temporaries"]
        ),
        "waste": _waste(tables, this_step, peak),
    }


def _replay(log: Log, before: Heap, after: Heap) -> list[Block]:
    """The blocks that were live at some time in the step."""
    columns = ("kind", "address", "size", "device", "site", "node", "shape", "dtype")
    events = list(zip(*(log.events[name].tolist() for name in columns), strict=True))
    live: dict[int, Block] = {}
    ended: list[Block] = []
    ran: dict[int, int] = {}

    def play(first: int, end: int) -> None:
        for at in range(first, end):
            kind, address, size, device, site, node, shape, dtype = events[at]
            if kind == Event.ALLOCATED:
                live[address] = Block(size, log.devices[device], site, bool(node), at)
            elif kind == Event.RAN:
                ran[node] = at
            elif (block := live.get(address)) is None:
                continue
            elif kind == Event.FREED:
                ended.append(live.pop(address))
                block.died = at
            elif kind == Event.GRADIENT:
                block.role = "gradients"
            else:
                if block.saved == NEVER or block.saved < log.start <= at:
                    block.saved, block.saver, block.shape, block.dtype = at, site, shape, dtype
                    block.nodes, block.used = (), 0
                block.used += size
                block.nodes = (*block.nodes[-15:], node)

    def give_roles(heap: Heap) -> None:
        for role, vertices in _roles(heap):
            for address in heap.buffers.address[heap.buffer_rows(vertices)].tolist():
                if address in live:
                    live[address].role = role

    play(0, log.start)
    ended.clear()
    buffers = before.buffers
    for address, size, device in zip(
        buffers.address.tolist(), buffers.size.tolist(), buffers.device.tolist(), strict=True
    ):
        live.setdefault(address, Block(size, before.strings[device]))
    give_roles(before)
    play(log.start, len(events))
    give_roles(after)
    blocks = [*ended, *live.values()]
    for block in blocks:
        block.released = max((ran.get(node, NEVER) for node in block.nodes), default=NEVER)
    return blocks


def _roles(heap: Heap) -> list[tuple[str, Array]]:
    """The buffer vertices of each lasting role. A later role overrides an earlier one."""
    edges = heap.edges

    def attribute(owners: Array, name: str) -> Array:
        named = (edges.link == Link.ATTRIBUTE) & (edges.label == heap.string_id(name))
        return np.asarray(
            edges.target[named & within(owners, edges.link == Link.CONTENT)[edges.source]]
        )

    def within(vertices: Array, follow: Array) -> Array:
        return graph.reachable(len(heap), edges.source[follow], edges.target[follow], vertices)

    def buffers(tensors: Array) -> Array:
        # A wrapper subclass, such as DTensor, has its bytes in a tensor that it refers to.
        inner = (
            (edges.link != Link.GRAD_FN)
            & (edges.label != heap.string_id("grad"))
            & (edges.link != Link.INNER)
        )
        inner &= (edges.link != Link.CLOSURE) & ~heap.has(Flag.MODULE | Flag.OPTIMIZER)[
            edges.target
        ]
        return np.flatnonzero(within(tensors, inner) & (heap.size > 0))

    optimizers = np.flatnonzero(heap.has(Flag.OPTIMIZER))
    is_tensor = heap.vertices.kind == Kind.TENSOR
    optimized = within(attribute(optimizers, "param_groups"), ~is_tensor[edges.source]) & is_tensor
    parameters = np.flatnonzero(heap.has(Flag.PARAMETER) | optimized)
    return [
        ("optimizer_state", buffers(attribute(optimizers, "state"))),
        ("gradients", buffers(attribute(parameters, "grad"))),
        ("parameters", buffers(parameters)),
    ]


def _peak(blocks: list[Block], start: int) -> tuple[int, int]:
    """The most that was live, and the first position at which it was."""
    changes = sorted(
        [(max(b.born, start - 1), b.size) for b in blocks] + [(b.died, -b.size) for b in blocks]
    )
    levels = np.cumsum([change for _, change in changes])
    return int(levels.max()), changes[int(levels.argmax())][0]


class Tables:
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


def _totals(rows: list[dict[str, Any]], *keys: str) -> list[dict[str, Any]]:
    sums: dict[tuple[Any, ...], Counter[str]] = defaultdict(Counter)
    for row in rows:
        sums[tuple(row[key] for key in keys)].update(
            {n: row[n] for n in ("count", "bytes", "bytes_at_peak")}
        )
    found = [dict(zip(keys, values, strict=True)) | dict(totals) for values, totals in sums.items()]
    return sorted(found, key=lambda row: -row["bytes"])


def fold_layers(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Rows by module, with the layers of one stack taken together."""
    return _totals(
        [row | {"module": LAYER_NUMBER.sub("*", row["module"] or "")} for row in rows], "module"
    )


def _waste(tables: Tables, saved: list[Block], peak: int) -> list[dict[str, Any]]:
    found = []

    def add(kind: str, row: dict[str, Any], size: int, message: str) -> None:
        if size >= max(SMALLEST_WASTE * peak, 1):
            place = {key: row[key] for key in ("file", "line", "code", "count")}
            found.append({"kind": kind, **place, "bytes": size, "message": message})

    constants = [block for block in saved if not block.has_node and block.born >= tables.log.start]
    for row in tables.rows(constants):
        if row["count"] >= FEWEST_REPEATS and not any(
            word in (row["op"] or "") + row["code"] for word in ("dropout", "rand")
        ):
            each = row["bytes"] // row["count"]
            message = (
                f"is rebuilt and saved {row['count']} times a step, {units.size(each)} each time: "
                f"{row['bytes_at_peak'] / peak:.0%} of the peak. It needs no gradient, so if it is the "
                "same on each pass, build it once, before the loop."
            )
            add("rebuilt", row, row["bytes"] - each, message)

    slices = [b for b in saved if 2 * b.used < b.size and b.born >= tables.log.start]
    for row in _totals(tables.rows(slices), "file", "line", "code"):
        message = f"is kept whole ({units.size(row['bytes'])}), though only a slice of it is saved. clone() the slice."
        add("slice", row, row["bytes"], message)

    unused = [b for b in saved if b.released == NEVER and b.born >= tables.log.start]
    for row in _totals(tables.rows(unused), "file", "line", "code")[:1]:
        size = sum(block.size for block in unused)
        message = (
            f"is the largest part of a graph that saves {units.size(size)} and is never backpropagated in this "
            "step. If no backward() follows, use torch.no_grad()."
        )
        add("unused_graph", row, size, message)
    return found
