import json
import subprocess

import pytest
import torch
from torch import nn

import graphtrace
from benchmarks.scoring import imported, labelled_lines
from tests.support.helpers import KIB, MIB, ROOT, cli, isolated, next_line, run_and_report, write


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


@pytest.mark.slow
@pytest.mark.parametrize("step", [1, 2, 4])
def test_a_chosen_step_of_a_script(tmp_path, step):
    options = ["--step", step, "--format", "json", "-o", tmp_path / "out.json"]
    result = cli("profile", *options, write(tmp_path, SCRIPT))
    assert (result.returncode, result.stdout) == (0, "finished\n"), result.stderr
    assert json.loads((tmp_path / "out.json").read_text())["saved_bytes"] == step * MIB


def test_a_step_that_the_script_never_takes(tmp_path):
    result = cli("profile", "--step", 9, write(tmp_path, SCRIPT))
    assert result.returncode == 2 and "took 5 steps" in result.stderr


def profile_of(folder, source):
    result = cli("profile", "--format=json", "-o", "out.json", write(folder, source), cwd=folder)
    assert result.returncode == 0, result.stderr
    return json.loads((folder / "out.json").read_text())


def apply(folder, patch):
    subprocess.run(["patch", "-sp1"], input=patch.encode(), cwd=folder, check=True)
    return (folder / "train.py").read_text()


def test_the_default_is_the_whole_runs_peak_and_every_report_has_it(tmp_path):
    profile, peak = profile_of(tmp_path, SCRIPT), run_and_report(tmp_path, SCRIPT)[1]["peak"]
    assert (profile["step"], profile["stage"], profile["saved_bytes"]) == (5, "training", 5 * MIB)
    assert (peak["bytes"], peak["step"], peak["stage"]) == (profile["peak_bytes"], 5, "training")
    assert peak["line"] == profile["at"]["line"] == 6


def test_a_variable_that_backward_lets_go_of_on_the_way(tmp_path):
    source = """
        import torch
        first, second = torch.ones(2048, 2048, requires_grad=True), torch.ones(2048, 512)
        guess = (first * 2) @ second
        loss = guess.norm()
        loss.backward()
    """
    profile = profile_of(tmp_path, source)
    patched = profile_of(tmp_path, apply(tmp_path, profile["patch"]))
    assert "del guess" in profile["patch"]
    assert patched["peak_bytes"] == profile["patched_peak_bytes"] < profile["peak_bytes"]


def test_no_patch_where_the_run_shows_that_it_would_change_something(tmp_path):
    source = """
        import tempfile, torch, weakref
        from operator import attrgetter
        net = torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(8)))
        optimizer = torch.optim.SGD(net.parameters())
        cache = {"data": torch.ones(1 << 21), "folder": tempfile.TemporaryDirectory()}
        watched = torch.ones(1 << 21)
        alive = weakref.ref(watched)
        def show():
            print(net(torch.ones(4096, 256)).mean())  # with its grad_fn
        for _ in range(3):
            loss = net(torch.ones(1024, 256)).sum()
            show()
            [g.norm() for g in map(attrgetter("grad"), net.parameters()) if g is not None]
            optimizer.zero_grad()
            loss.backward()
        print(alive() is None)
    """
    profile = profile_of(tmp_path, source)
    assert (profile["patch"], profile["patched_peak_bytes"]) == ("", profile["peak_bytes"])


@isolated
def test_a_step_that_runs_out_of_memory_is_explained_as_far_as_it_ran():
    def step():
        kept = torch.ones(MIB)
        return kept, torch.empty(1 << 50)

    profile = graphtrace.profile(step)
    assert (profile.peak_bytes, profile.out_of_memory.requested) == (4 * MIB, 4 << 50)
    assert "the part that ran" in str(profile)


@isolated
def test_memory_does_not_grow_with_the_run():
    import gc

    from graphtrace.peak.blocks import Block, Save
    from graphtrace.profiling import ScriptProfiler

    weight, counts = torch.nn.Parameter(torch.ones(8)), []
    optimizer, profiler = torch.optim.SGD([weight]), ScriptProfiler(None, counts.append, None)
    for _ in range(2):
        for _ in range(300):
            weight.sin().sum().backward()
            weight.cos().sum()
            optimizer.step()
        counts.append(sum(type(each) in (Block, Save) for each in gc.get_objects()))
    profiler.finish(None)
    assert counts[1] <= counts[0] < 100


def test_a_leaks_rewritten_line_comes_as_a_patch(tmp_path):
    source = """
        import torch
        net, log = torch.nn.Linear(64, 64), {"scores": []}
        for _ in range(50):
            log["scores"].append(net(torch.randn(64, 64)).tanh().sum())  # to plot
    """
    run_and_report(tmp_path, source)
    fixed = apply(tmp_path, cli("report", "out", "--format=patch", cwd=tmp_path).stdout)
    assert (
        'log["scores"].append(net(torch.randn(64, 64)).tanh().sum().detach())  # to plot' in fixed
    )
    assert cli("report", "out", "--format=patch", cwd=tmp_path).stdout == ""


@isolated
def test_a_compiled_graph_is_not_called_unused():
    net = torch.compile(nn.Sequential(nn.Linear(64, 4096), nn.GELU()), backend="aot_eager")
    profile = graphtrace.profile(lambda: net(torch.ones(256, 64)).sum().backward())
    assert profile.saved_bytes > MIB and profile.waste == []


@pytest.mark.slow
def test_fsdps_gathered_weights_are_weights(tmp_path):
    source = """
        import torch, torch.distributed as dist
        from torch.distributed.fsdp import fully_shard
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        net = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(4)))
        mesh = dist.init_device_mesh("cpu", (1,))
        for part in (*net, net):
            fully_shard(part, mesh=mesh)
        net(torch.ones(8, 1024)).sum().backward()
    """
    profile = profile_of(tmp_path, source)
    assert profile["saved_bytes"] < MIB and profile["waste"] == []
    assert profile["categories"]["parameters"] >= 16 * MIB <= profile["categories"]["gradients"]
