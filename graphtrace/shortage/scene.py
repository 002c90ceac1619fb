"""What a capture shows of a failed allocation: dead variables, pinned segments, large tensors."""

import math
import os
import re
import shlex
from collections import Counter, defaultdict
from functools import cached_property
from typing import NamedTuple

import numpy as np

from graphtrace.explain.diagnosis import Diagnosis
from graphtrace.growth.suspect import JOINING_OPS
from graphtrace.heap.holdings import Holding
from graphtrace.model.authors import Author
from graphtrace.model.messages import Failure, Segment
from graphtrace.model.paths import Link
from graphtrace.model.peak import Tensors
from graphtrace.model.places import Frame
from graphtrace.peak.allocator import LARGEST_SMALL, SMALL_SEGMENT, Allocator, Exhausted
from graphtrace.peak.breakdown import named_buffers
from graphtrace.peak.tables import layers_together
from graphtrace.snapshots.peaks import is_loading, spot_at
from graphtrace.snapshots.schema import Array, Flag, Kind
from graphtrace.source.edits import Drop
from graphtrace.source.program import Program

Shapes = dict[str, tuple[int, ...]]  # by path
BATCH_OPTION = re.compile(r"""["'](--(?:[\w-]*batch(?:[_-]?size)?|bs))["']""")
MOST_SHAPES, MOST_ROWS = 64, 500


class Dead(NamedTuple):
    drop: Drop
    path: str
    edges: Array


class Scene:
    def __init__(self, diagnosis: Diagnosis, failure: Failure) -> None:
        self.diagnosis, self.heap, self.tree = diagnosis, diagnosis.heap, diagnosis.paths.tree
        assert self.heap.sources.texts
        self._texts = self.heap.sources.texts
        self.stack = tuple(
            each._replace(file=self._texts.cell_names.get(each.file, each.file))
            for each in failure.stack
            if each.author != Author.OURSELVES
        )
        self.on_device = np.asarray(self.heap.buffers.device == self.heap.string_id(failure.device))

    def bytes_of(self, vertices: Array) -> int:
        rows = self.heap.buffer_rows(vertices)
        return int(self.heap.buffers.size[rows[self.on_device[rows]]].sum())

    def freed_by(self, dead: list[Dead]) -> Array:
        return self.tree.freed(np.concatenate([np.zeros(0, int), *(each.edges for each in dead)]))

    @cached_property
    def dead(self) -> list[Dead]:
        """The fewest dead variables that free nearly all that dead variables can."""
        program = Program(self._texts)
        found = [
            Dead(drop, str(self.diagnosis.paths.path(edges[:1])), edges)
            for frame in dict.fromkeys(self.stack)
            if frame.author == Author.USER
            for drop in program[frame.file].dead.at(
                frame.function, frame.line, self._is_main(frame)
            )
            if len(edges := self._variable(frame, drop.name))
        ]
        most = self.bytes_of(self.freed_by(found)) if found else 0
        for each in reversed(found.copy()):
            others = [other for other in found if other is not each]
            if not most or self.bytes_of(self.freed_by(others)) >= 0.98 * most:
                found = others
        return found

    def _is_main(self, frame: Frame) -> bool:
        outermost = [each for each in self.stack if each.author == Author.USER][-1]
        return frame.file == outermost.file and not self.heap.moment.in_ipython

    def _variable(self, frame: Frame, name: str) -> Array:
        heap, tree = self.heap, self.tree
        modules = [module for module, file in heap.moment.files.items() if file == frame.file]
        scope = modules[0] if modules else "main"
        if frame.function != "<module>":
            scope += f".{frame.function.replace('.<locals>', '()')}()"
        is_scope = np.isin(heap.vertices.kind, (Kind.FRAME, Kind.NAMESPACE))
        scopes = np.flatnonzero(is_scope & (heap.vertices.name == heap.string_id(scope)))
        edges = tree.out_edges(scopes if len(scopes) == 1 else scopes[:0])  # not in recursion
        is_named = (tree.link[edges] == Link.ATTRIBUTE) & (
            tree.label[edges] == heap.string_id(name)
        )
        return np.asarray(edges[is_named])

    def pinning(self, segments: list[Segment]) -> list[str]:
        """The holders of what lies in mostly empty segments, by their share of those."""
        segments = sorted(segments, key=lambda each: each.address)
        starts, buffers = [each.address for each in segments], self.heap.buffers
        wasted = Counter[str]()
        for row, _, pin in named_buffers(self.diagnosis) if segments else ():
            segment = segments[np.searchsorted(starts, buffers.address[row], "right") - 1]
            if pin and self.on_device[row] and 0 < 2 * segment.allocated < segment.size:
                wasted[pin] += int(buffers.size[row]) * segment.size // segment.allocated
        return [path for path, size in wasted.most_common(4) if 50 * size > wasted.total()]

    def fits_if_expandable(self, segments: list[Segment], limit: int, request: int) -> bool:
        """With the same blocks and the same gaps, laid end to end in expandable segments."""
        buffers, allocator = self.heap.buffers, Allocator(math.inf, is_expandable=True)
        rows = np.flatnonzero(self.on_device)
        rows = rows[np.argsort(buffers.address[rows])]
        starts, gaps = buffers.address[rows], []
        for segment in segments:
            at, end = segment.address, segment.address + segment.size
            if segment.in_pool or segment.size <= SMALL_SEGMENT:  # small blocks stay as they are
                limit -= segment.size * bool(segment.in_pool or segment.allocated)
                continue
            for row in rows[np.searchsorted(starts, at) : np.searchsorted(starts, end)].tolist():
                if (gap := buffers.address.item(row) - at) > LARGEST_SMALL:
                    gaps.append(allocator.allocate(gap))
                size = allocator.allocate(buffers.size.item(row)).size
                at = buffers.address.item(row) + size
        for each in gaps:
            allocator.free(each)
        allocator.limit = limit
        allocator.empty_cache()
        try:
            allocator.allocate(request)
        except Exhausted:
            return False
        return allocator.reserved <= limit

    def fit_command(self) -> str:
        """From the source, since the job's own arguments may be secrets."""
        scripts = [each.file for each in self.stack if each.author == Author.USER]
        if not scripts or self.heap.moment.in_ipython:
            return ""
        texts = map(self._texts.of, dict.fromkeys([scripts[-1], *self.heap.moment.files.values()]))
        option = next((found[1] for each in texts if (found := BATCH_OPTION.search(each))), "")
        words = ["graphtrace", "fit", os.path.basename(scripts[-1]), *[option] * bool(option)]
        return f"{shlex.join(words)} {{n}}"

    def rebuilt(self, request: int) -> Holding | None:
        """The holder of a tensor that the failing torch.cat was to make anew, and larger."""
        buffers, sites = self.heap.buffers, self.heap.sites
        is_like = self.on_device & (buffers.size < request) & (2 * buffers.size >= request)
        for row in np.flatnonzero(is_like & (buffers.site >= 0)).tolist():
            site = buffers.site.item(row)
            if sites.op(site) in JOINING_OPS and sites.stack(site)[:1] == self.stack[:1]:
                holdings = self.diagnosis.holdings.all
                return next(each for each in holdings if buffers.vertex[row] in each.vertices)
        return None

    def cuda_graphs(self) -> list[str]:
        """The paths to CUDAGraph objects, if there are many."""
        heap, patterns = self.heap, self.diagnosis.holdings.ownership.patterns
        graphs = np.flatnonzero(heap.vertices.type == heap.string_id("CUDAGraph"))
        ids = patterns.of_vertex[graphs]
        return [
            str(self.diagnosis.paths.path(self.tree.parent_edge[graphs[ids == pattern]]))
            for pattern, count in Counter(ids.tolist()).most_common(2)
            if pattern >= 0 and count > 2
        ]

    def largest(self, lasting: set[int]) -> list[Tensors]:
        """By line, module and shape. `lasting` are the rows of weights, gradients and state."""
        heap, buffers = self.heap, self.heap.buffers
        alike: dict[tuple[int, int, int], list[int]] = defaultdict(list)
        for row in set(np.flatnonzero(self.on_device).tolist()) - lasting:
            tensor = heap.tensor_of.item(row)
            shape = heap.tensors.shape.item(tensor) if tensor >= 0 else -1
            alike[buffers.site.item(row), shape, buffers.size.item(row)].append(tensor)
        ranked = sorted(alike.items(), key=lambda each: -each[0][2] * len(each[1]))
        return layers_together(
            Tensors(
                **vars(spot_at(heap.sites, site, heap.sources)),
                op=heap.sites.op(site) if site >= 0 else None,
                shape=None if shape is None else list(shape),
                dtype=heap.strings[heap.tensors.dtype[tensors[0]]] if tensors[0] >= 0 else None,
                count=len(tensors),
                bytes=size * len(tensors),
                bytes_at_peak=size * len(tensors),
            )
            for (site, _, size), tensors in ranked[:MOST_ROWS]
            for shape in [heap.shape_of(tensors[0]) if tensors[0] >= 0 else None]
        )


def input_shapes(diagnosis: Diagnosis) -> Shapes:
    """Of the tensors with names that were loaded, and not computed, in the latest step."""
    heap, tree = diagnosis.heap, diagnosis.paths.tree
    tensors, buffers = heap.tensors, heap.buffers
    rows = np.flatnonzero((tensors.buffer >= 0) & ~heap.has(Flag.PARAMETER)[tensors.vertex])
    rows = rows[buffers.step[heap.row[tensors.buffer[rows]]] >= (heap.moment.step or 0) - 1]
    rows = rows[tree.link[tree.parent_edge[tensors.vertex[rows]]] <= Link.KEY]
    found: Shapes = {}
    for row in rows[np.argsort(tree.distance[tensors.vertex[rows]])][:MOST_SHAPES].tolist():
        site, shape = buffers.site.item(heap.row[tensors.buffer[row]]), heap.shape_of(row)
        if shape and site >= 0 and is_loading(heap.sites, site):
            found[str(diagnosis.paths.path(tree.parent_edge[tensors.vertex[[row]]]))] = shape
    return found
