"""fit and the remedies, against torch's real allocator on the test double, and on the CPU."""

import contextlib
import functools
import json
import os
import random

import pytest
import torch
from torch import nn

import graphtrace
from benchmarks import sizes
from benchmarks.processes import in_new_process
from graphtrace.peak.allocator import Allocator, Exhausted
from tests import cuda_double
from tests.support.helpers import MIB, cli, isolated, run_and_report, write

on_double = [pytest.mark.skipif(not torch.version.cuda, reason="torch has no CUDA")]
on_double.append(pytest.mark.xdist_group("sizes"))


def cases(everything, quick):
    return [
        pytest.param(*e, marks=on_double + [pytest.mark.slow] * (e not in quick))
        for e in everything
    ]


@pytest.fixture(scope="module")
def double():
    with sizes.on_the_double() as zygote:
        yield zygote


def random_trace(seed, allocate, free, reserved):
    """What is reserved after each allocation, and whether that failed."""
    chooser, live, figures = random.Random(seed), [], []
    for _ in range(400):
        if live and chooser.random() < 0.45:
            free(live.pop(chooser.randrange(len(live))))
            continue
        count = len(live)
        with contextlib.suppress(Exhausted, torch.OutOfMemoryError):
            live.append(allocate(int(2 ** chooser.uniform(8, 26.5))))
        figures.append((reserved(), len(live) == count))
    return figures


def on_torch(seed, is_expandable):
    os.environ["CUDA_DOUBLE_MIB"] = "300"
    os.environ["PYTORCH_CUDA_ALLOC_CONF"] = f"expandable_segments:{is_expandable}"
    torch._C._accelerator_setAllocatorSettings(os.environ["PYTORCH_CUDA_ALLOC_CONF"])
    allocate = functools.partial(torch.empty, dtype=torch.uint8, device="cuda")
    return random_trace(seed, allocate, id, torch.cuda.memory_reserved)


def on_the_model(seed, *settings):
    model = Allocator(300 * MIB, *settings)
    return random_trace(seed, model.allocate, model.free, lambda: model.reserved)


@pytest.mark.parametrize("is_expandable", cases([(False,), (True,)], [(False,), (True,)]))
def test_the_allocator_model_reserves_what_torch_does(double, is_expandable):
    traces = [double.call(on_torch, seed, is_expandable) for seed in range(8)]
    are_same = [
        real in [on_the_model(seed, is_expandable, order) for order in (False, True)]
        for seed, real in enumerate(traces)
    ]
    # A second expandable segment may get a released one's addresses, which is neither order.
    assert sum(are_same) >= (6 if is_expandable else 8)
    assert any(failed for each in traces for _, failed in each)


FITS = [(name, card) for name in sizes.MODELS for card in sizes.CARDS]


@pytest.mark.parametrize(
    "name, card", cases(FITS, [("gpt_by_length", 512), ("unrolled_gru", 512), ("inference", 1024)])
)
def test_the_largest_n_runs_and_its_peak_is_as_predicted(double, name, card):
    score = sizes.score_fit(double, name, card, with_tracker=False)
    assert score.ran and abs(score.peak_error) < 0.01
    assert score.largest >= 0.97 * score.true_largest


def check(scores, kinds):
    assert {each.kind for each in scores} >= kinds
    for each in scores:
        assert abs(each.error) < (0.05 if each.kind == "precision" else 0.03), each
        assert each.measured < each.before


EVERY_KIND = {"checkpoint", "precision", "optimizer", "chunked_loss", "attention"}


@pytest.mark.parametrize("name", cases([(each,) for each in sizes.SIZES], [("mlp",)]))
def test_each_remedy_gives_the_peak_that_it_predicts(double, name):
    check(double.call(sizes.score_remedies, name), EVERY_KIND if name == "gpt" else set())


@pytest.mark.parametrize("name, n", cases([("encoder", 2)], []))
def test_only_what_helps_is_offered_where_the_optimizer_is_the_peak(double, name, n):
    scores = double.call(sizes.score_remedies, name, n)
    assert [each.code[:13] for each in scores] == ["torch.optim.A", "foreach=False"]
    check(scores, {"optimizer"})


def on_the_cpu(*arguments):
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    return sizes.score_remedies(*arguments)


@pytest.mark.slow
def test_the_fewest_blocks_that_reach_a_size_are_checkpointed():
    scores = in_new_process(on_the_cpu, "gpt_by_length", 128, 22 * MIB)
    check(scores, {"checkpoint", "precision"})
    (fewest,) = [each for each in scores if each.kind == "checkpoint"]
    assert "[:3]" in fewest.code and fewest.measured <= 22 * MIB


@isolated
def test_a_function_on_the_cpu():
    model = nn.Sequential(nn.Linear(64, 512), nn.Tanh(), nn.Linear(512, 1))
    optimizer = torch.optim.Adam(model.parameters())

    def step(n):
        optimizer.zero_grad()
        model(torch.ones(n, 64)).mean().backward()
        optimizer.step()

    found = graphtrace.fit(step, "32MiB")
    peaks = [graphtrace.profile(lambda n=n: step(found.largest + n)).peak_bytes for n in (0, 1)]
    assert found.peak_bytes == peaks[0] <= 32 * MIB < peaks[1]
    with pytest.raises(graphtrace.FitError, match=r"failed at n = 2:\sZeroDivisionError"):
        graphtrace.fit(lambda n: 1 / 0)


ENDLESS = """
import sys, torch
model = torch.nn.Sequential(*[torch.nn.Linear(256, 256) for _ in range(8)])
try:
    with torch.no_grad():
        while True:
            model(torch.ones(int(sys.argv[1].partition("=")[2]), 256))
finally:
    open("saved", "w")
"""


def test_a_script_with_no_optimizer_and_no_end(tmp_path):
    script = write(tmp_path, ENDLESS, "my sérver.py")
    result = cli("fit", "--memory", "8MiB", "--format", "json", script, "--batch={n}", cwd=tmp_path)
    found = json.loads(result.stdout)
    assert found["largest"] == (8 * MIB - 8 * 257 * 1024) // 3072 and "run 4" in result.stderr
    assert "only repeated itself" in " ".join(found["notes"])
    assert not (tmp_path / "saved").exists()


def test_bad_input_is_named(tmp_path):
    script = write(tmp_path, "import sys; sys.exit('no such dataset')")
    for arguments, words in {
        (script, "8"): "no argument has {n}",
        ("--memory", "big", script, "{n}"): "'big' is not a size",
        (script, "{n}"): "failed at n = 2:\nno such dataset",
    }.items():
        result = cli("fit", *arguments)
        assert result.returncode == 2 and words in result.stderr


TOO_BIG = f"""
import argparse, runpy
parser = argparse.ArgumentParser()
parser.add_argument("--batch-size", type=int, default=100)
runpy.run_path({str(sizes.SCRIPT)!r})["build"]("gpt")[-1](parser.parse_args().batch_size)
"""


@pytest.mark.parametrize("card", cases([(1000,)], [(1000,)]))
def test_a_step_that_is_too_big_gets_remedies_and_the_command_to_run(tmp_path, card):
    result, report = run_and_report(tmp_path, TOO_BIG, env=cuda_double.card(card))
    failure = report["out_of_memory"]
    assert failure["fit_command"] == "graphtrace fit train.py --batch-size {n}"
    peaks = {each["kind"]: each["peak_bytes"] for each in failure["remedies"]}
    assert {"checkpoint", "chunked_loss"} <= peaks.keys() and "model.blocks" in result.stderr
    assert list(peaks.values()) == sorted(peaks.values())


FRAGMENTS = """
import torch
new = lambda mebibytes: torch.empty(mebibytes << 20, dtype=torch.uint8, device="cuda")
kept, gaps = [], []
for _ in range({count}):
    if {gap} > 20:
        new({gap} + 2)
    gaps.append(new({gap}))
    kept.append(new(2))
del gaps
new(200)
"""


@pytest.mark.parametrize("gap, count", cases([(9, 46), (98, 5)], []))
def test_the_model_says_whether_expandable_segments_would_help(tmp_path, gap, count):
    source, card = FRAGMENTS.format(gap=gap, count=count), cuda_double.card(560)
    failure = run_and_report(tmp_path, source, env=card)[1]["out_of_memory"]
    setting = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
    has_helped = run_and_report(tmp_path, source, env=card | setting)[0].returncode == 0
    assert failure["verdict"] == "fragmentation"
    assert failure["expandable_would_help"] == has_helped == (gap > 20)


WITH_EVALUATION = """
import torch
from torch import nn
model = nn.Sequential(*(m for _ in range(9) for m in (nn.Linear(64, 64), nn.GELU())))
optimizer = torch.optim.SGD(model.parameters())
for step in range(4):
    loss = model(torch.ones(4096, 64)).sum()
    if step == 0:
        print(torch.ones(99).sum().item())
    loss.backward()
    optimizer.step()
    if step == 1:
        torch.ones(15 << 18)
"""


def test_no_remedy_goes_below_what_the_rest_of_the_run_needs(tmp_path):
    cli("profile", "--format", "json", "-o", tmp_path / "found", write(tmp_path, WITH_EVALUATION))
    remedies = json.loads((tmp_path / "found").read_text())["remedies"]
    assert [round(each["peak_bytes"] / MIB) for each in remedies] == [15, 15]
