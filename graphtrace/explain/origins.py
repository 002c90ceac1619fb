"""The lines that made a set of buffers and nodes."""

import re
from collections import Counter, defaultdict

import numpy as np

from graphtrace.model.places import Frame, Origin, Place
from graphtrace.snapshots.heap import Heap
from graphtrace.snapshots.schema import Array
from graphtrace.source.sources import Sources

MOST_ORIGINS = 10
LAYER_NUMBER = re.compile(r"(?<![^.])\d+(?=\.|$)")


def place(sources: Sources, frame: Frame | None) -> Place | None:
    return frame and Place(frame.file, frame.line, sources.line(frame.file, frame.line))


def common_module(weights: dict[str, int]) -> str | None:
    """The heaviest module, with the layers of one stack taken together, as in blocks.*.mlp."""
    families: dict[str, Counter[str]] = defaultdict(Counter)
    for module, weight in weights.items():
        families[LAYER_NUMBER.sub("*", module)][module] += weight
    family = max(families, key=lambda name: families[name].total())
    (heaviest, weight), *_ = families[family].most_common()
    return (heaviest if 2 * weight > families[family].total() else family) or None


def origins(heap: Heap, vertices: Array, by_nodes: bool) -> tuple[list[Origin], Array | None]:
    """Largest first, and the sites of the largest."""
    buffers, nodes = heap.buffer_rows(vertices), heap.node_rows(vertices)
    sites, index = np.unique(
        np.concatenate([heap.buffers.site[buffers], heap.nodes.site[nodes]]), return_inverse=True
    )
    sizes = np.bincount(index[: len(buffers)], heap.buffers.size[buffers], len(sites)).astype(int)
    counts = np.bincount(index[len(buffers) :], minlength=len(sites))
    node_type = np.zeros(len(sites), int)
    node_type[index[len(buffers) :]] = heap.vertices.type[heap.nodes.vertex[nodes]]

    by_line: dict[tuple[str, int], list[int]] = defaultdict(list)
    for at, site in enumerate(sites.tolist()):
        if frame := heap.sites.origin(site):
            by_line[frame.file, frame.line].append(at)
    first, second = (counts, sizes) if by_nodes else (sizes, counts)

    def describe(file: str, line: int, rows: list[int]) -> Origin:
        ops: Counter[str | None] = Counter()
        modules: Counter[str] = Counter()
        classes: dict[str, str | None] = {}
        for at in rows:
            ops[heap.sites.op(sites[at]) or heap.strings[node_type[at]] or None] += int(first[at])
            modules[heap.sites.module(sites[at]) or ""] += int(first[at])
            classes[heap.sites.module(sites[at]) or ""] = heap.sites.module_class(sites[at])
        module = common_module(modules)
        kinds = {
            kind for name, kind in classes.items() if module in (name, LAYER_NUMBER.sub("*", name))
        }
        heaviest = int(sites[max(rows, key=first.__getitem__)])
        return Origin(
            file,
            line,
            heap.sources.line(file, line),
            op=ops.most_common(1)[0][0],
            bytes=int(sizes[rows].sum()),
            nodes=int(counts[rows].sum()),
            module=module,
            module_class=kinds.pop() if len(kinds) == 1 else None,
            stack=list(map(str, heap.sites.origin_stack(heaviest))),
        )

    ranked = sorted(by_line.items(), key=lambda e: (-first[e[1]].sum(), -second[e[1]].sum(), e[0]))
    found = [describe(*line, rows) for line, rows in ranked[:MOST_ORIGINS]]
    return found, sites[ranked[0][1]] if ranked else None
