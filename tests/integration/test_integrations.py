"""PyTorch's memory viewer, notebooks and pytest."""

import pickle
import re

import pytest
import torch
from jupyter_client.manager import start_new_kernel
from torch.cuda import _memory_viz

import graphtrace
from graphtrace.runtime.native import target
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


@pytest.fixture(scope="module")
def run_cell():
    manager, client = start_new_kernel(kernel_name="python3")

    def run(code):
        messages = []
        client.execute_interactive(code, output_hook=messages.append, timeout=300)
        shown = [each["content"]["data"] for each in messages if "data" in each["content"]]
        return shown[-1] if shown else None

    run("%load_ext graphtrace\nimport graphtrace, torch")
    yield run
    client.stop_channels()
    manager.shutdown_kernel(now=True)


@pytest.mark.xdist_group("kernel")
class TestNotebook:
    def test_the_cell_magic_shows_html(self, run_cell):
        run_cell("kept = {'<b>': []}")
        for mode in ("", "leaks"):
            shown = run_cell(f"%%graphtrace {mode}\nkept['<b>'].append(torch.ones(4096))")
            assert "kept[&#39;&lt;b&gt;&#39;]" in shown["text/html"]
            assert "Leak 1 of 1" in shown["text/plain"]
        assert "Peak of one step" in run_cell("%%graphtrace profile\ntorch.ones(9)")["text/html"]
        run_cell("del kept")

    @pytest.mark.parametrize(
        ("cell", "holder"),
        [
            ("torch.ones(1 << 22)", "Out["),
            ("def fail(batch): raise KeyError\nfail(torch.ones(1 << 22))", "last_traceback"),
        ],
        ids=["result", "traceback"],
    )
    def test_ipythons_own_holders_and_the_command_that_clears_them(self, run_cell, cell, holder):
        run_cell(cell)
        look = (
            "top = graphtrace.snapshot().holders[:1]; [(h.paths, h.bytes, h.advice) for h in top]"
        )
        ((paths, size, advice),) = eval(run_cell(look)["text/plain"])
        assert holder in " ".join(paths) and size == 16 * MIB
        for command in re.findall("`(.*?)`", advice):
            run_cell(command)
        assert all(size < MIB for _, size, _ in eval(run_cell(look)["text/plain"]))


CACHE = str(target.cache_dir())  # pytester moves the home folder


def test_the_pytest_marker_and_fixture(pytester, monkeypatch):
    monkeypatch.setenv("GRAPHTRACE_CACHE", CACHE)
    pytester.makepyfile(
        """
        import sys, pytest
        kept = []

        def test_inert():
            assert "torch" not in sys.modules and "graphtrace.leaks" not in sys.modules

        def step(keep):
            import torch
            kept.append(torch.ones(4096) if keep else None)

        @pytest.mark.no_leaks(steps=4)
        @pytest.mark.parametrize("keep", [False, True])
        def test_marked(keep):
            step(keep)

        @pytest.mark.parametrize("keep", [False, True])
        def test_fixture(assert_no_leaks, keep):
            assert_no_leaks(lambda: step(keep))
        """
    )
    result = pytester.runpytest_subprocess("--strict-markers")
    result.assert_outcomes(passed=3, failed=2)
    result.stdout.fnmatch_lines(
        ["*test_marked?True*", "Leak 1 of 1: *kept[[]*", "*test_fixture?True*"]
    )
