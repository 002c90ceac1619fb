"""Turns the extension's messages into heaps and sites: addresses and symbols become names."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import numpy as np

from graphtrace.model.host import Figures, Resident
from graphtrace.model.report import Sample
from graphtrace.snapshots.heap import NODE_WEIGHT, TENSOR_OBJECTS, Heap, Moment
from graphtrace.snapshots.peaks import read_peak
from graphtrace.snapshots.schema import (
    Array,
    Buffers,
    Edges,
    Frames,
    HostSizes,
    HostTables,
    Kind,
    Nodes,
    SiteRows,
    Tensors,
    Vertices,
)
from graphtrace.snapshots.sites import Sites
from graphtrace.snapshots.wire import Message
from graphtrace.source.sources import Sources
from graphtrace.source.texts import Texts

RECENT_POINTS = 16  # of the timeline, which show how high a step goes
ModulePaths = Mapping[tuple[int, int], str]  # by a module's address and its type's


@dataclass
class Names:
    modules: ModulePaths = field(default_factory=dict)
    files: Mapping[str, str] = field(default_factory=dict)  # other names for some


def device_name(index: int) -> str:
    return "cpu" if index < 0 else f"cuda:{index}"


def read_module_paths(message: Message) -> ModulePaths:
    rows = message.table("modules")
    keys = zip(rows["address"].tolist(), rows["type"].tolist(), strict=True)
    return dict(zip(keys, message.texts("modules.path"), strict=True))


def read_timeline(message: Message) -> list[Sample]:
    columns = message.table("timeline")
    return list(map(Sample, *(columns[name].tolist() for name in Sample._fields)))


def read_sites(message: Message, names: Names | None = None) -> Sites:
    names = names or Names()
    strings = message.texts("strings")
    if names.files:
        strings = [names.files.get(text, text) for text in strings]
    sites, frames = message.table("sites"), message.table("frames")
    del frames["first_seen"]
    added: dict[str, int] = {}

    def column(texts: Iterable[str]) -> Array:
        ids = [added.setdefault(text, len(strings) + len(added)) for text in texts]
        return np.array(ids, np.int32)

    modules = (sites.pop("module_address"), sites.pop("module_type"), sites["module_class"])
    sites["module"] = column(
        names.modules.get((address, kind)) or strings[name]
        for address, kind, name in zip(*(each.tolist() for each in modules), strict=True)
    )
    sites["device"] = column(map(device_name, sites["device"].tolist()))
    strings += added
    return Sites(strings, Frames(**frames), SiteRows(**sites))


def note_first_sightings(message: Message, sites: Sites, texts: Texts) -> None:
    seen = message.column("frames.first_seen")
    for file in np.unique(sites.frames.file).tolist():
        texts.saw_running(sites.strings[file], float(seen[sites.frames.file == file].min()))


def read_heap(message: Message, texts: Texts, notes: list[str]) -> Heap:
    numbers = message.column("inputs.number").tolist()
    cells = {f: f"In[{n}]" for f, n in zip(message.texts("inputs.file"), numbers, strict=True)}
    texts.cell_names |= cells
    modules = read_module_paths(message)
    sites = read_sites(message, Names(modules, cells))
    moment = Moment(
        time=message.number("time"),
        step=message.number("step") or None,
        clock=message.number("clock"),
        gc_enabled=message.number("gc_enabled"),
        settled=message.number("settled"),
        profiler_records_shapes=message.number("profiler_records_shapes"),
        in_ipython=message.number("in_ipython"),
        notes=list(notes),
        timeline=read_timeline(message),
    )
    if fault := message.text("fault"):
        moment.notes.append(f"tracing turned itself off after an internal error: {fault}")
    if not moment.settled:
        moment.notes.append("another thread was at work during the capture: bytes are lower bounds")

    for name, file in zip(message.texts("files.module"), message.texts("files.path"), strict=True):
        if name.endswith("main__"):
            name = os.path.basename(file).removesuffix(".py")
            texts.was_read_at_start(file)
        moment.files[name] = file
    # A magic's cell has two files with one number. The one with more lines has the cell's own text.
    inputs = zip(message.texts("cells.file"), message.texts("cells.text"), strict=True)
    for file, text in sorted(inputs, key=lambda each: each[1].count("\n")):
        texts.add(cells.get(file, file), text)
    note_first_sightings(message, sites, texts)

    sources, vertices = Sources(texts), message.table("vertices")
    moment.peak = read_peak(message, sites, sources)
    heap = Heap(
        sites.strings,
        Vertices(**vertices, bound=_bounds(vertices, message.table("bounds"))),
        Edges(**message.table("edges")),
        Tensors(**message.table("tensors")),
        Nodes(**message.table("nodes")),
        Buffers(**message.table("buffers")),
        sites.frames,
        sites.rows,
        moment,
        sources,
        module_paths=modules,
    )
    if "host_sizes.items" in message:
        vertices = message.table("host_vertices")
        heap.host = HostTables(
            Vertices(**vertices, bound=_bounds(vertices, message.table("host_bounds"))),
            Edges(**message.table("host_edges")),
            HostSizes(**message.table("host_sizes")),
        )
        moment.host = _host_figures(message, heap)
    return heap


def read_resident(message: Message) -> Resident:
    return Resident(*(message.number(f"resident.{name}") for name in Resident._fields))


def _host_figures(message: Message, heap: Heap) -> Figures:
    numbers = {name: column.item() for name, column in message.table("host").items()}
    recent = heap.moment.timeline[-RECENT_POINTS:]
    is_all_on_cpu = (heap.buffers.device == heap.string_id("cpu")).all()
    # The second highest, since a peak that came once, as in loading, is not used again.
    highest = min(sorted(each.peak for each in recent if is_all_on_cpu)[-2:], default=0)
    return Figures(
        resident=read_resident(message),
        tensor_objects=NODE_WEIGHT * len(heap.nodes.key) + TENSOR_OBJECTS * len(heap.tensors.used),
        reused=max(highest - numbers["tensors"], 0),
        **{name: message.number(f"host_whole.{name}") for name in ("arrays", "objects", "figures")},
        **numbers,
    )


def _bounds(vertices: dict[str, Array], bounds: dict[str, Array]) -> Array:
    by_address = dict(zip(bounds["address"].tolist(), bounds["items"].tolist(), strict=True))
    addresses, rows = vertices["address"], np.flatnonzero(vertices["kind"] == Kind.OBJECT)
    column = np.zeros(len(addresses), np.int64)
    rows = rows[np.isin(addresses[rows], bounds["address"], kind="sort")]
    column[rows] = [by_address[address] for address in addresses[rows].tolist()]
    return column
