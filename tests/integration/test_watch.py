"""What the watcher reports, and what it keeps quiet about."""

import collections
import json
import logging
import sys
import time
import types

import pytest
import torch
from prometheus_client import CollectorRegistry
from torch import nn

import graphtrace
from benchmarks.workloads import WORKLOADS
from tests.support.helpers import MIB, isolated


class Job:
    def __init__(self, kind=torch.optim.Adam):
        self.model = nn.Sequential(nn.Linear(32, 256), nn.ReLU(), nn.Linear(256, 1))
        self.optimizer = kind(self.model.parameters(), lr=1e-3)

    def loss(self, rows=64):
        return self.model(torch.randn(rows, 32)).square().mean()

    def step(self, rows=64):
        self.optimizer.zero_grad()
        loss = self.loss(rows)
        loss.backward()
        self.optimizer.step()
        return loss


def names(watcher):
    return [leak.paths[0].rpartition(".")[2] for leak in watcher.leaks]


def keep_stepping(job, until):
    """The supervisor judges while the job goes on."""
    deadline = time.monotonic() + 60
    while not until():
        assert time.monotonic() < deadline
        job()
        time.sleep(0.01)


@isolated
def test_a_local_is_reported_once_everywhere(tmp_path):
    records, called, registry = [], [], CollectorRegistry()
    logging.getLogger("graphtrace").addFilter(lambda record: records.append(record.getMessage()))
    job, history = Job(), []
    with graphtrace.watch(tmp_path, called.append, prometheus=registry) as watcher:
        keep_stepping(lambda: [job.step(), history.append(torch.ones(MIB // 4))], lambda: called)
        assert names(watcher) == ["history[*]"] and watcher.metrics()["graphtrace/leaks"] == 1
        labels = {"device": "cpu", "phase": "forward"}
        assert registry.get_sample_value("graphtrace_live_bytes", labels) == len(history) * MIB
        assert registry.get_sample_value("graphtrace_leaks_total") == 1
    (leak,), (message,) = called, records
    assert leak.bytes_per_step == MIB and leak.seconds_left > 0
    assert "history[*]" in message and "memory runs out in" in message
    (events,) = tmp_path.glob("*.events.jsonl")
    (event,) = map(json.loads, events.read_text().splitlines())
    assert (event["event"], event["paths"]) == ("leak", leak.paths)
    assert {path.stat().st_mode & 0o777 for path in tmp_path.iterdir()} == {0o600}


@isolated
def test_a_leak_that_starts_late_and_a_second_one_later(tmp_path):
    job, first, second = Job(), [], []
    with graphtrace.watch(tmp_path) as watcher:
        for step in range(1600):
            job.step()
            if step >= 1000:
                first.append(torch.ones(MIB // 16))
            if step >= 1500:
                second.append(torch.ones(MIB // 4))
    assert sorted(names(watcher)) == ["first[*]", "second[*]"]
    assert sorted(leak.began_at_step for leak in watcher.leaks) == [1002, 1502]


@pytest.mark.parametrize("period", [10, 50, 300])
@isolated
def test_a_leak_in_each_evaluation(tmp_path, period):
    job, scores = Job(), []
    with graphtrace.watch(tmp_path) as watcher:
        for _ in range(12):
            for _ in range(period):
                job.step()
            scores += [job.loss(256) for _ in range(4)]
    assert names(watcher) == ["scores[*]"]


@isolated
def test_a_leak_of_nodes_alone(tmp_path):
    job, total = Job(), 0
    with graphtrace.watch(tmp_path) as watcher:
        for _ in range(1500):
            total += job.step()
    assert names(watcher) == ["total"]
    assert (watcher.leaks[0].nodes_per_step, len(watcher.leaks[0].paths)) == (
        pytest.approx(8, 0.01),
        1,
    )


@isolated
def test_steps_marked_by_hand(tmp_path):
    job, outputs = Job(), []
    with graphtrace.watch(tmp_path) as watcher:
        for _ in range(100):
            outputs.append(job.loss(1024))
            graphtrace.step()
    assert names(watcher) == ["outputs[*]"]
    assert watcher.leaks[0].bytes_per_step == pytest.approx(1024 * 4 * (32 + 256 + 1), abs=8)


@isolated
def test_a_server_with_no_steps(tmp_path):
    job, cache, deadline = Job(), {}, time.monotonic() + 60
    with graphtrace.watch(tmp_path) as watcher, torch.no_grad():
        while not watcher.leaks and time.monotonic() < deadline:
            cache[f"request {len(cache)}"] = job.model[0](torch.randn(1024, 32))
            time.sleep(0.01)
        assert names(watcher) == ["cache[*]"]
    assert watcher.leaks[0].bytes_per_step is None and watcher.leaks[0].bytes_per_second > 0


def warm_up(job, app, step):
    job.step()
    if step < 20:
        app.cache.append(torch.ones(MIB // 4))


def varying_lengths(job, app, step):
    rows = int(torch.randint(1, 50 + 5 * step, ()))
    app.batch, app.loss = torch.randn(rows, 256), job.step(rows)


def accumulation(job, app, step):
    for _ in range(4):
        job.loss().backward()
    job.step()


def evaluation_and_checkpoints(job, app, step):
    job.step()
    if step % 40 == 39:
        with torch.no_grad():
            outputs = [job.model[0](torch.randn(256, 32)) for _ in range(20)]
        app.predictions = torch.cat(outputs)
        app.best = {name: value.clone() for name, value in job.model.state_dict().items()}


def outputs_cleared_each_epoch(job, app, step):
    app.cache.append(job.step().detach())
    if step % 100 == 99:
        app.cache.clear()


def bounded_replay_buffer(job, app, step):
    job.step()
    vars(app).setdefault("replay", collections.deque(maxlen=10_000)).append(torch.ones(4096))


@pytest.mark.parametrize(
    "healthy",
    [
        warm_up,
        varying_lengths,
        accumulation,
        evaluation_and_checkpoints,
        outputs_cleared_each_epoch,
        bounded_replay_buffer,
    ],
)
@isolated
def test_healthy_jobs_stay_silent(tmp_path, healthy):
    app = sys.modules["app"] = types.ModuleType("app")
    job, app.cache, called = Job(), [], []
    with graphtrace.watch(tmp_path, called.append) as watcher:
        for step in range(450):
            healthy(job, app, step)
    assert (called, watcher.leaks) == ([], [])


@pytest.mark.slow
@pytest.mark.parametrize(("name", "steps"), [("changing shapes", 3000), ("transformer", 100)])
@isolated
def test_a_steady_job_is_seldom_captured(tmp_path, name, steps):
    step = WORKLOADS[name]("cpu")
    with graphtrace.watch(tmp_path) as watcher:
        for _ in range(steps):
            step()
    assert watcher.report.processes[0].captures <= 5


@pytest.mark.slow
@isolated
def test_growth_that_stops_is_withdrawn(tmp_path):
    job, kept, called = Job(), [], []
    with graphtrace.watch(tmp_path, called.append) as watcher:
        keep_stepping(lambda: [job.step(), kept.append(torch.ones(MIB // 4))], lambda: called)
        keep_stepping(job.step, lambda: not watcher.leaks)
    (events,) = tmp_path.glob("*.events.jsonl")
    kinds = [json.loads(line)["event"] for line in events.read_text().splitlines()]
    assert (kinds, watcher.leaks) == (["leak", "withdrawn"], [])


@isolated
def test_stop_from_the_callback(tmp_path):
    job, kept, stopped = Job(), [], []
    watcher = graphtrace.watch(tmp_path, lambda _: stopped.append(watcher.stop()))
    keep_stepping(lambda: [job.step(), kept.append(job.loss())], lambda: stopped)
    assert names(watcher) == ["kept[*]"]


@isolated
def test_ignored_paths_are_counted(tmp_path):
    job, meant, other = Job(), [], []
    with graphtrace.watch(tmp_path, ignore=["mea*"]) as watcher:
        for _ in range(100):
            job.step()
            meant.append(job.loss())
            other.append(job.loss())
    assert (names(watcher), watcher.report.ignored) == (["other[*]"], 1)
    assert "Ignored: 1 finding" in str(watcher.report)


@pytest.mark.parametrize("way", ["a new optimizer", "one for each group", "compiled"])
@isolated
def test_steps_are_counted(tmp_path, way):
    job = Job(torch.optim.SGD)
    groups = [torch.optim.SGD([each]) for each in job.model.parameters()]
    compiled = torch.compile(lambda: job.optimizer.step(), backend="eager")
    with graphtrace.watch(tmp_path) as watcher:
        for step in range(30):
            if way == "a new optimizer" and step % 10 == 0:
                job = Job()
            job.loss().backward()
            if way == "one for each group":
                [each.step() for each in groups]
            else:
                compiled() if way == "compiled" else job.optimizer.step()
    assert watcher.report.measured == "30 steps"
