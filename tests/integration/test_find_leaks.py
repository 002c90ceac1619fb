"""A leak, as against a warm-up, garbage and a buffer that is still filling."""

import collections
import functools
import gc
import itertools
import json
import queue
import random

import pytest
import torch
from torch import nn

import graphtrace
from graphtrace.reports import text
from tests.support.helpers import KIB, isolated


def block():
    return torch.ones(16 * KIB)


def graph():
    return block().requires_grad_().sin().sum()


def leaks(step, **options):
    return [leak.paths for leak in graphtrace.find_leaks(step, **options).leaks]


def test_two_leaks_are_two_findings_largest_first(app):
    app.small, app.large = [], {}

    def step():
        app.small.append(block())
        app.large[len(app.large)] = [block(), block()]

    report = graphtrace.find_leaks(step)
    found = [(leak.paths, leak.bytes, leak.bytes_per_step) for leak in report.leaks]
    assert found == [
        (["app.large[*]"], 24 * 128 * KIB, 128 * KIB),
        (["app.small[*]"], 24 * 64 * KIB, 64 * KIB),
    ]
    assert json.loads(json.dumps(report.to_dict()))["leaks"][0]["paths"] == ["app.large[*]"]


def test_a_tensor_that_is_rebuilt_larger(app):
    app.seen = block()
    assert leaks(lambda: setattr(app, "seen", torch.cat([app.seen, block()]))) == [["app.seen"]]


def test_a_warm_up_that_ends_in_the_first_half(app):
    app.cache = []
    assert leaks(lambda: len(app.cache) < 14 and app.cache.append(block())) == []


@pytest.mark.parametrize("seed", range(4))
def test_a_value_of_varying_size(app, seed):
    sizes = random.Random(seed)
    assert leaks(lambda: setattr(app, "x", torch.ones(sizes.randrange(1 << 18)))) == []


def test_under_a_kibibyte_a_step(app):
    app.losses = []
    assert leaks(lambda: app.losses.append(graph().detach())) == []


@pytest.mark.parametrize("kind", ["deque", "queue", "lru_cache"])
@pytest.mark.parametrize("make", [block, graph])
def test_a_bounded_buffer_leaks_only_if_it_piles_up_graphs(app, kind, make):
    app.deque, app.queue = collections.deque(maxlen=500), queue.Queue(500)
    app.lru_cache, keys = functools.lru_cache(500)(lambda key: make()), itertools.count()
    steps = {
        "deque": lambda: app.deque.append(make()),
        "queue": lambda: app.queue.put(make()),
        "lru_cache": lambda: app.lru_cache(next(keys)),
    }
    report = graphtrace.find_leaks(steps[kind])
    assert [leak.bound for leak in report.leaks] == [500] * (make is graph)
    assert next(h for h in report.holders if h.paths[0].startswith("app.")).bound == 500


@pytest.mark.parametrize("collecting", [True, False])
@isolated
def test_garbage_leaks_only_with_the_collector_off(collecting):
    gc.set_threshold(10**9) if collecting else gc.disable()

    def step():
        cycle = [block()]
        cycle.append(cycle)

    assert [leak.kind for leak in graphtrace.find_leaks(step).leaks] == ["cycle"] * (not collecting)


def test_an_optimizer_does_not_add_steps(app):
    app.kept, optimizer = [], torch.optim.SGD([nn.Parameter(block())])
    (leak,) = graphtrace.find_leaks(
        lambda: [optimizer.step(), optimizer.step(), app.kept.append(block())]
    ).leaks
    assert leak.bytes_per_step == 64 * KIB


def test_an_error_in_the_step_passes_through_and_stops_tracing():
    with pytest.raises(ZeroDivisionError):
        graphtrace.find_leaks(lambda: 1 / 0)
    assert graphtrace.tag(block()) is None
    with pytest.raises(TypeError, match="takes a function"):
        graphtrace.find_leaks(block())
    with pytest.raises(ValueError, match="steps >= 2"):
        graphtrace.find_leaks(block, steps=1)


def test_names_cannot_steer_a_terminal(app):
    setattr(app, "x\x1b[2J\n", kept := [])
    report = graphtrace.find_leaks(lambda: kept.append(block()))
    assert "\x1b" not in str(report) and r"x\x1b[2J\n" in str(report)
    assert "\x1b[1;31mLeak 1" in text.render(report, colour=True)
    assert "\x1b[2J" not in text.render(report, colour=True)
