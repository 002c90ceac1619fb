"""PyTorch's own memory viewer reads our files."""

import pickle
import re

import torch
from torch.cuda import _memory_viz

import graphtrace
from tests.support.helpers import MIB, cli


def test_torchs_viewer_reads_a_cpu_run(app, tmp_path):
    with graphtrace.trace():
        app.kept = [torch.ones(MIB).sin() for _ in range(3)]
    graphtrace.snapshot().save(tmp_path / "file")
    cli("report", tmp_path / "file", "--format", "memory-viz", "-o", tmp_path / "viz")
    data = pickle.loads((tmp_path / "viz").read_bytes())
    assert "total_allocated: 12." in _memory_viz.segsum(data)
    assert _memory_viz.trace(data).count("4.0MiB]") == 3
    assert "<html" in _memory_viz.trace_plot(data) and "<html" in _memory_viz.segment_plot(data)
    stacks = _memory_viz.memory(data, format_flamegraph=str)
    assert re.search(r"aten::sin;.*held by app.kept\[\*\] 4194304", stacks)
