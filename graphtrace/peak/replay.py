"""Replays a step's log into the life of each block."""

from dataclasses import dataclass

import numpy as np

from graphtrace.heap import graph
from graphtrace.model.paths import Link
from graphtrace.snapshots.heap import Heap
from graphtrace.snapshots.schema import Array, Event, Flag, Kind
from graphtrace.snapshots.sites import Sites

NEVER = 1 << 62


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


def replay(log: Log, before: Heap, after: Heap) -> list[Block]:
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
