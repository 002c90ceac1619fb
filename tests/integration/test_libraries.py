"""Healthy and leaking loops of other people's code."""

import ast
import csv
import sys
import types

import pytest
import torch
from torch import nn

import graphtrace
from tests.support.helpers import ROOT, cli, first_paths, isolated, python, report_of, write


def gpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(n_layer=2, n_embd=32, n_head=2, vocab_size=300, eos_token_id=None)
    return GPT2LMHeadModel(config), torch.randint(300, (2, 8))


def generate(app, leaking):
    app.model, ids = gpt2()

    def step():
        output = app.model.generate(ids, max_new_tokens=4, return_dict_in_generate=True)
        app.kept.append(output if leaking else output.sequences.tolist())

    return step, "app.kept[*]", "transformer.h.*.attn"


def resnet(app, leaking):
    from torchvision.models import resnet18

    app.model = resnet18(num_classes=4)
    optimizer = torch.optim.SGD(app.model.parameters(), momentum=0.9)

    def step():
        optimizer.zero_grad()
        app.model(torch.randn(2, 3, 32, 32)).mean().backward()
        optimizer.step()
        with torch.set_grad_enabled(leaking):
            app.kept.append(app.model(torch.randn(2, 3, 32, 32)).mean())

    return step, "app.kept[*]", "layer1.*.conv"


def metric(app, leaking):
    from torchmetrics.classification import BinaryAUROC

    app.auroc = BinaryAUROC()

    def step():
        app.auroc(torch.rand(512), torch.randint(2, (512,)))
        if not leaking:
            app.auroc.reset()

    return step, "app.auroc.target[*]", ""


def compiled(app, leaking):
    app.model = torch.compile(nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 1)))

    def step():
        loss = app.model(torch.randn(64, 64)).mean()
        loss.backward() if not leaking else app.kept.append(loss)

    return step, "app.kept[*]", ""


@isolated
def check(loop, leaking):
    app = sys.modules["app"] = types.ModuleType("app")
    app.kept = []
    step, path, module = loop(app, leaking)
    leaks = graphtrace.find_leaks(step).leaks
    assert [leak.paths[0] for leak in leaks[:1]] == [path] * leaking, leaks
    for origin in leaks[0].origins[:1] if leaking else []:
        assert origin["file"] == __file__, origin
        assert bool(origin["module"]) or not module, origin


@pytest.mark.slow
@pytest.mark.parametrize("leaking", [False, True], ids=["healthy", "leaking"])
@pytest.mark.parametrize("loop", [generate, resnet, metric, compiled])
def test_find_leaks(loop, leaking):
    if loop is resnet:
        pytest.importorskip("torchvision")
    check(loop=loop, leaking=leaking)


@pytest.mark.slow
def test_the_lightning_example(tmp_path):
    result = python(ROOT / "examples/with_lightning.py", cwd=tmp_path)
    report = report_of(tmp_path / "graphtrace-out")
    assert first_paths(report["leaks"]) == ["with_lightning.model.codes[*]"]
    assert (report["measured"], report["leaks"][0]["kept_at"]["line"]) == ("100 steps", 22)
    with next(tmp_path.glob("logs/**/metrics.csv")).open() as file:
        assert float(list(csv.DictReader(file))[-1]["graphtrace/live_bytes"]) > 0, result.stderr


@pytest.mark.slow
def test_the_transformers_example(tmp_path):
    result = python(ROOT / "examples/with_transformers.py", cwd=tmp_path)
    report = report_of(tmp_path / "graphtrace-out")
    assert first_paths(report["leaks"]) == ["with_transformers.activations[*]"], result.stderr
    assert report["measured"] == "100 steps"
    logged = ast.literal_eval(result.stdout.splitlines()[-1])
    assert float(logged["graphtrace/live_bytes"]) > 0


@pytest.mark.slow
@pytest.mark.parametrize("example", ["with_lightning", "with_transformers"])
def test_run_finds_nothing_once_the_leak_is_removed(tmp_path, example):
    source = (ROOT / f"examples/{example}.py").read_text()
    for leak in ("self.codes.append(code)", "activations.append(output)"):
        source = source.replace(leak, "None")
    result = cli("run", "--fail-on-leak", "-o", "out", write(tmp_path, source), cwd=tmp_path)
    assert (result.returncode, report_of(tmp_path / "out")["measured"]) == (0, "100 steps")
