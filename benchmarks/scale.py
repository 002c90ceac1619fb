"""Time and memory on large heaps."""

import gc
import json
import sys
import tempfile
import time
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import graphtrace
from benchmarks.processes import resident_bytes
from graphtrace.reports import memory_viz
from graphtrace.runtime.native.loader import extension


def seconds(function: Callable[[], object], repeats: int = 3) -> float:
    def once() -> float:
        started = time.perf_counter()
        result = function()
        elapsed = time.perf_counter() - started
        del result
        return elapsed

    return min(once() for _ in range(repeats))


def node_chain(count: int) -> object:
    """Nodes alone, as `total += loss` leaves them."""
    total, weight = torch.zeros(()), torch.ones((), requires_grad=True)
    for _ in range(count // 2):
        total = total + weight.neg()
    return total


def kept_graphs(count: int) -> object:
    """A list of losses, each with ten nodes and two saved tensors."""
    weight = torch.ones(4, requires_grad=True)
    return [
        (weight + 0).sin().neg().exp().neg().neg().neg().neg().neg().sum()
        for _ in range(count // 10)
    ]


def tensor_list(count: int) -> object:
    return [torch.empty(4) for _ in range(count)]


def python_objects(count: int) -> object:
    return [torch.empty(4), *([[at]] for at in range(count // 2))]


HEAPS = {
    "node chain": node_chain,
    "kept graphs": kept_graphs,
    "tensors": tensor_list,
    "Python objects": python_objects,
}


def _fill(heap: str, count: int) -> Any:
    app: Any = sys.modules.setdefault("app", types.ModuleType("app"))
    with graphtrace.trace():
        app.kept = HEAPS[heap](count)
    return app


def _peak_bytes() -> int:
    status = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    return int(status["VmHWM"].split()[0]) << 10


def snapshot_cost(heap: str, count: int) -> dict[str, float]:
    _fill(heap, count)
    collect, before = seconds(gc.collect), resident_bytes()
    taken = seconds(lambda: graphtrace.snapshot().holders)
    memory = _peak_bytes() - before
    nodes = sum(each.nodes for each in graphtrace.snapshot().holders)
    return {"seconds": taken, "gc": collect, "budget": 4 * collect + 2e-6 * nodes, "bytes": memory}


def operations(heap: str, count: int) -> dict[str, float]:
    """Each starts from a snapshot that has worked nothing out yet, as on the command line."""
    app = _fill(heap, count // 2)
    earlier = graphtrace.snapshot().diagnosis.heap
    del app.kept
    _fill(heap, count)
    now = graphtrace.snapshot().diagnosis.heap
    subject = app.kept[-1] if isinstance(app.kept, list) else app.kept
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "snapshot")
        calls: dict[str, Callable[[graphtrace.Snapshot], object]] = {
            "save": lambda each: each.save(path),
            "load": lambda each: graphtrace.load(path),
            "diff": lambda each: each.diff(graphtrace.Snapshot(earlier)),
            "why": lambda each: each.why(subject),
            "freed_by": lambda each: each.freed_by("app.kept"),
            "text": lambda each: str(each.report()),
            "json": lambda each: json.dumps(each.report().to_dict()),
            "html": lambda each: each.report().to_html(),
            "memory-viz": lambda each: memory_viz.render(each.tables),
        }
        return {
            name: seconds(lambda: call(graphtrace.Snapshot(now)), repeats=2)  # noqa: B023
            for name, call in calls.items()
        }


def html_page(count: int) -> str:
    _fill("tensors", count)
    return graphtrace.snapshot().report().to_html()


def allocation_bytes(count: int, traced: bool) -> int:
    """The growth of peak resident memory while `count` tensors are made."""
    extension().install()
    before = resident_bytes()
    if traced:
        graphtrace.start()
    kept = tensor_list(count)
    return _peak_bytes() - before if kept else 0


def objgraph_seconds(count: int) -> float:
    """One chain from a module to one tensor, which is the part of a snapshot that it can do."""
    import objgraph

    app = _fill("tensors", count)
    return seconds(lambda: objgraph.find_backref_chain(app.kept[-1], objgraph.is_proper_module), 1)
