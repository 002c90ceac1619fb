"""Sorts memory by what it is for, and names what pins each kind."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from graphtrace.advice.native import NATIVE
from graphtrace.explain.diagnosis import Diagnosis
from graphtrace.explain.subject import Subject
from graphtrace.heap import graph
from graphtrace.model.authors import Author
from graphtrace.model.paths import Link
from graphtrace.model.peak import Category, Part, Pin
from graphtrace.model.places import location
from graphtrace.snapshots.heap import Heap
from graphtrace.snapshots.peaks import is_loading
from graphtrace.snapshots.schema import Array, Flag, Kind
from graphtrace.snapshots.sites import Sites, builds_module, own_frame

MOST_PINS, MOST_SORTED = 4, 50_000
GATHERING = ("all_gather", "unshard", "alloc_storage")


class Usage(NamedTuple):
    """What is known of one block at the moment in question."""

    size: int
    site: int
    pin: str
    role: Category | None
    is_saved: bool
    is_old: bool  # from before this step
    is_repeated: bool  # its line runs in later steps too, or it has a graph
    is_dead: bool


class Named(NamedTuple):
    row: int  # in the heap's buffers
    role: Category | None
    pin: str


def parts_of(usages: Iterable[Usage], sites: Sites) -> list[Part]:
    """Every category, in their own order."""
    pins: dict[Category, Counter[str]] = defaultdict(Counter)
    alike = Counter[Usage]()
    for usage in usages:
        alike[usage._replace(size=0)] += usage.size
    for usage, size in alike.items():
        stack = sites.origin_stack(usage.site)
        origin = next((f for f in stack if f.author <= Author.LIBRARY), None) or own_frame(stack)
        line = location(origin.file, origin.line) if origin else ""
        pins[_category(usage, sites)][usage.pin or line] += size
    return [
        Part(
            category,
            pins[category].total(),
            [Pin(*each) for each in pins[category].most_common(MOST_PINS) if each[0]],
        )
        for category in Category
    ]


def is_gathered(sites: Sites, site: int) -> bool:
    """Whether it makes room for FSDP's whole weights."""
    stack = sites.stack(site)
    return any("/fsdp/" in f.file and any(map(f.function.count, GATHERING)) for f in stack)


def _category(usage: Usage, sites: Sites) -> Category:
    site = usage.site
    if usage.role:
        return usage.role
    if is_gathered(sites, site) or builds_module(sites.stack(site)):
        return Category.PARAMETERS
    if site >= 0 and sites.strings[sites.rows.landmark[site]] == "cublas":
        return Category.TEMPORARIES
    if usage.is_old and usage.is_repeated:
        return Category.LEFTOVERS
    if usage.is_saved:
        return Category.SAVED_ACTIVATIONS
    if usage.is_old and usage.is_dead:
        return Category.LEFTOVERS
    if site < 0:
        return Category.DATA if usage.pin else Category.OTHER
    return Category.DATA if usage.is_old or is_loading(sites, site) else Category.TEMPORARIES


def named_buffers(diagnosis: Diagnosis) -> Iterator[Named]:
    heap = diagnosis.heap
    roles = {row: role for role, vertices in _roles(heap) for row in heap.row[vertices].tolist()}
    for holding in diagnosis.holdings.all:
        # The line that made it says more than a local of torch's, or "native code", would.
        frame = Subject(diagnosis.facts, holding).frame
        is_torchs = frame is not None and heap.vertices.author[frame] >= Author.RUNTIME
        is_nameless = is_torchs or holding.identity.root.anchorage in NATIVE
        for row in heap.buffer_rows(holding.vertices).tolist():
            has_line = is_nameless and heap.buffers.site[row] >= 0
            yield Named(row, roles.get(row), "" if has_line else holding.paths[0])


def usages_in(diagnosis: Diagnosis, device: str, dead: Array) -> Iterator[Usage]:
    """From a capture alone. `dead` are the vertices that only dead variables keep."""
    heap, step = diagnosis.heap, diagnosis.heap.moment.step or 0
    buffers, is_dead = heap.buffers, np.isin(heap.buffers.vertex, dead)
    in_graph = diagnosis.facts.saving_edge[buffers.vertex] >= 0
    # What the first step made may be from loading, and what a later one made cannot be.
    is_repeated = (buffers.node > 0) | (buffers.step > 0)
    for row, role, pin in named_buffers(diagnosis):
        if heap.strings[buffers.device[row]] == device:
            is_old = bool(buffers.step[row] < step or is_dead[row])
            facts = map(bool, (in_graph[row], is_old, is_repeated[row], is_dead[row]))
            yield Usage(int(buffers.size[row]), int(buffers.site[row]), pin, role, *facts)


def by_category(diagnosis: Diagnosis) -> list[Part]:
    """Of all that is live. Nothing for a heap whose buffers would take seconds to sort."""
    heap = diagnosis.heap
    if len(heap.buffers.size) > MOST_SORTED:
        return []
    devices, dead = heap.bytes_by_device(heap.row[heap.buffers.vertex]), np.zeros(0, int)
    usages = (each for device in devices for each in usages_in(diagnosis, device, dead))
    return [each for each in parts_of(usages, heap.sites) if each.bytes]


def _roles(heap: Heap) -> list[tuple[Category, Array]]:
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
    # A sharded weight is no Parameter by its class.
    in_module = within(np.flatnonzero(heap.has(Flag.MODULE)), edges.link == Link.CONTENT)
    is_sharded = np.zeros(len(heap), bool)
    is_sharded[edges.target[in_module[edges.source]]] = True
    is_sharded &= heap.vertices.type == heap.string_id("DTensor")
    parameters = np.flatnonzero(heap.has(Flag.PARAMETER) | optimized | is_sharded)
    return [
        (Category.OPTIMIZER_STATE, buffers(attribute(optimizers, "state"))),
        (Category.GRADIENTS, buffers(attribute(parameters, "grad"))),
        (Category.PARAMETERS, buffers(parameters)),
    ]
