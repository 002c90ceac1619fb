"""The magic, in a real kernel."""

import re

import pytest
from jupyter_client.manager import start_new_kernel

from tests.support.helpers import MIB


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
    def test_the_first_look_has_no_false_co_owners(self, run_cell):
        run_cell("data = torch.ones(1 << 20)")
        rows = run_cell("%graphtrace")["text/plain"].splitlines()
        assert rows[rows.index("Largest holders") + 1].split() == [
            "4.0",
            "MiB",
            "tensor",
            "main.data",
        ]
        run_cell("del data")

    def test_a_cell_that_runs_out_of_memory(self, run_cell):
        shown = run_cell("%%graphtrace\nsize = 1 << 50\ntorch.empty(size)")["text/plain"]
        assert re.match(r"Out of memory on cpu, .* at In\[\d+\]:3", shown)

    def test_why_gives_every_name_after_del(self, run_cell):
        run_cell(
            "model = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in 'ab'))\n"
            "optimizer, weights = torch.optim.SGD(model.parameters()), model.state_dict()\n"
            "loss, head = model(torch.ones(1, 1024)).sum(), model[1]"
        )

        def to_drop():
            text = " ".join(run_cell("%graphtrace why model")["text/plain"].split())
            names, size = re.search(r"Dropping (.*) frees (.*? MiB)", text).groups()
            return set(re.findall(r"`main\.(\w+)", names)), size

        others = {"optimizer", "weights", "loss", "head"}
        assert to_drop() == ({"model", *others}, "8.0 MiB")
        run_cell("del model")
        assert to_drop() == (others, "8.0 MiB")
        run_cell(f"del {', '.join(others)}")
        assert "have been freed" in run_cell("%graphtrace why model")["text/plain"]

    def test_the_cell_magic_shows_html(self, run_cell):
        run_cell("kept = {'<b>': []}")
        for mode, says in (("", "Growing, but no leak"), ("leaks", "Leak 1 of 1")):
            shown = run_cell(f"%%graphtrace {mode}\nkept['<b>'].append(torch.ones(4096))")
            assert "kept[&#39;&lt;b&gt;&#39;]" in shown["text/html"]
            assert says in shown["text/plain"]
        assert re.search(r"allocated +In\[\d+\]:2 +kept", shown["text/plain"])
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
