import json

import pytest
import torch
from torch import nn

import graphtrace
from benchmarks.scoring import imported, labelled_lines
from tests.support.helpers import KIB, MIB, ROOT, cli, isolated, next_line, write


@isolated
def test_the_parts_add_up_to_the_peak_that_torch_measures():
    model = nn.Sequential(nn.Linear(256, 512), nn.Tanh(), nn.Linear(512, 1))
    optimizer, x = torch.optim.Adam(model.parameters()), torch.ones(4096, 256)
    weights = sum(each.nbytes for each in model.parameters())

    def step():
        model(x).sum().backward()
        optimizer.step()

    profile = graphtrace.profile(step)
    with torch.profiler.profile(profile_memory=True) as theirs:
        step()
    events = [each for each in theirs.profiler.kineto_results.events() if each.name() == "[memory]"]
    changes = torch.tensor([each.nbytes() for each in sorted(events, key=lambda e: e.start_ns())])
    parts = profile.categories
    assert (
        sum(parts.values()) == profile.peak_bytes == profile.start_bytes + changes.cumsum(0).max()
    )
    assert parts["parameters"] == parts["gradients"] == weights
    assert parts["optimizer_state"] == 2 * weights + 4 * 4
    assert parts["saved_activations"] == x.nbytes + 8 * MIB

    tanh = profile.saved[0]  # which the next layer saves too
    assert (tanh["op"], tanh["module"], tanh["shape"], tanh["dtype"], tanh["count"]) == (
        "aten::tanh",
        "1",
        [4096, 512],
        "float32",
        1,
    )
    assert "no leak" in profile.verdict and "comes back after backward" in profile.verdict
    assert profile.waste == [] and profile.saved_by_op.to_pandas()["bytes"].sum() == 12 * MIB


@isolated
def test_the_one_hot_decoder_on_the_first_screen():
    source = (ROOT / "tests/corpus/forum_copy_decoder_one_hot.py").read_text()
    with imported(source) as program:
        profile = graphtrace.profile(program.setup())
    waste, screen = profile.waste[0], " ".join(" ".join(str(profile).splitlines()[:24]).split())
    assert waste["line"] in labelled_lines(source, "origin")
    assert "This is no leak" in screen and "saved 24 times a step" in screen
    assert "most of the peak" in screen
    assert 2 * profile.saved_by_line[0]["bytes_at_peak"] > profile.peak_bytes


@isolated
def test_a_slice_that_saves_its_base_and_a_graph_that_is_never_used():
    weight = torch.ones(KIB, requires_grad=True)

    def step():
        (weight * torch.ones(KIB, KIB)[0]).sum().backward()
        (weight * torch.ones(512, KIB)).sum().item()

    first = next_line() - 4
    found = [(each["kind"], each["line"], each["bytes"]) for each in graphtrace.profile(step).waste]
    assert found == [("slice", first, 4 * MIB), ("unused_graph", first + 1, 2 * MIB)]


@isolated
def test_a_leak_is_called_one():
    weight, losses = torch.ones(MIB, requires_grad=True), []
    verdict = graphtrace.profile(lambda: losses.append(weight.exp().sum())).verdict
    assert "looks like a leak" in verdict and "losses[*]" in verdict and "No backward" in verdict


SCRIPT = """
import torch
weight = torch.nn.Parameter(torch.ones(1024))
optimizer = torch.optim.SGD([weight])
for step in range(1, 6):
    (weight * torch.ones(256 * step, 1024)).sum().backward()
    optimizer.step()
print("finished")
"""


@pytest.mark.parametrize("step", [1, 2, 4])
def test_a_chosen_step_of_a_script(tmp_path, step):
    options = ["--step", step, "--format", "json", "-o", tmp_path / "out.json"]
    result = cli("profile", *options, write(tmp_path, SCRIPT))
    assert (result.returncode, result.stdout) == (0, "finished\n"), result.stderr
    assert json.loads((tmp_path / "out.json").read_text())["saved_bytes"] == step * MIB


def test_a_step_that_the_script_never_takes(tmp_path):
    result = cli("profile", "--step", 9, write(tmp_path, SCRIPT))
    assert result.returncode == 2 and "took 5 steps" in result.stderr
