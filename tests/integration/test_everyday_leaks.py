"""Short leaks that differ in how the source spells the holder. Expectations are model-labelled."""

import pytest

from benchmarks.processes import in_new_process
from benchmarks.scoring import labelled_lines
from tests.support.helpers import diagnose

PRELUDE = """
import copy, heapq, itertools, torch
net = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 64))
out, numbers = lambda: net(torch.randn(64, 64)), itertools.count()
"""

PROGRAMS = {
    ("log.__defaults__[0][*]", "graph"): """
def log(value, seen=[]):
    seen.append(value)  # kept
def step(): log(out())
""",
    ("Meter.values[*]", "graph"): """
class Meter:
    values = []
    def update(self, value):
        self.values.append(value)  # kept
def step(): Meter().update(out())
""",
    ("best[*]", "graph"): """
best = []
def step():
    heapq.heappush(best, (next(numbers), out()))  # kept
""",
    ("net.out_*", "graph"): """
def step():
    setattr(net, f"out_{next(numbers)}", out())  # kept
""",
    ("average['0.weight']", "graph"): """
average = copy.deepcopy(net.state_dict())
def step():
    for name, weight in net.named_parameters():
        average[name] = 0.9 * average[name] + 0.1 * weight  # kept
""",
    ("teacher[*].weight", "graph"): """
teacher = copy.deepcopy(net).requires_grad_(False)
def step():
    for slow, fast in zip(teacher.parameters(), net.parameters()):
        slow.mul_(0.9).add_(fast, alpha=0.1)  # kept
""",
    ("firsts[*]", "view"): """
firsts = []
def step():
    firsts.append(out().detach().numpy()[:, 0])  # kept
""",
    ("checkpoints[*]", "tensor"): """
checkpoints = {}
def step():
    checkpoints[f"epoch {next(numbers)}"] = copy.deepcopy(net.state_dict())  # kept
""",
}


@pytest.mark.parametrize(("path", "kind"), PROGRAMS)
def test_one_finding_with_its_kind_and_lines(path, kind):
    source = PRELUDE + PROGRAMS[path, kind]
    (leak,) = in_new_process(diagnose, source)["leaks"]
    assert (leak["paths"][0], leak["kind"]) == (f"program.{path}", kind)
    assert {leak["kept_at"]["line"]} == labelled_lines(source, "kept")
    assert leak["origins"][0]["file"] == leak["kept_at"]["file"]
