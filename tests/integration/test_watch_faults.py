"""Our faults stay ours, and what a dying job leaves behind."""

import contextlib
import json
import os
import signal
import subprocess
import sys

import pytest

import graphtrace
from tests.support.helpers import (
    MIB,
    cli,
    first_paths,
    python,
    report_of,
    run_and_report,
    status_in,
    wait_until,
    write,
)

JOB = """
import os, shutil, sys, threading, time, torch, graphtrace
weight = torch.nn.Parameter(torch.ones(8))
optimizer, kept = torch.optim.SGD([weight]), []
def train(steps):
    for _ in range(steps):
        weight.sum().backward()
        optimizer.step()
        kept.append(torch.ones(1 << 16))
"""


def run_job(folder, source):
    return python(write(folder, JOB + source + "\nprint('done')\nsys.exit(7)"), cwd=folder)


FAULTS = {
    "full disk": (
        "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))\n"
        "watcher = graphtrace.watch('out')",
        "cannot write to",
    ),
    "read-only directory": ("watcher = graphtrace.watch('/proc/out')", "cannot write to"),
    "directory is a file": ("watcher = graphtrace.watch(__file__)", "cannot write to"),
    "deleted directory": ("watcher = graphtrace.watch('out'); shutil.rmtree('out')", None),
    "callback raises": ("watcher = graphtrace.watch('out', lambda _: 1 / 0)", "ZeroDivisionError"),
}


@pytest.mark.slow
@pytest.mark.parametrize("fault", FAULTS)
def test_the_job_runs_on_and_is_still_watched(tmp_path, fault):
    setup, message = FAULTS[fault]
    result = run_job(
        tmp_path, f"{setup}\ntrain(120)\nwatcher.stop()\nassert len(watcher.leaks) == 1"
    )
    assert (result.returncode, result.stdout) == (7, "done\n"), result.stderr
    ours = [line for line in result.stderr.splitlines() if line.startswith("graphtrace:")]
    assert [message in line for line in ours] == [True] * bool(message)
    assert not list(tmp_path.rglob("*.partial"))


ALLOCATING_THREADS = """
def allocate(count):
    for number in range(count):
        eval(f"torch.ones({number % 99 + 1}).add_(1)")
# With or without us, a child hangs if it is forked during another thread's first call of an op.
allocate(99)
for _ in range(2):
    threading.Thread(target=allocate, args=[10**9], daemon=True).start()
"""


@pytest.mark.slow
@pytest.mark.stress
def test_forks_while_other_threads_allocate(tmp_path):
    forks = """
for _ in range(20):
    if not (child := os.fork()):
        import signal; signal.alarm(60)
        train(2)
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
watcher.stop()
print('done', flush=True)
os._exit(7)
"""
    result = run_job(tmp_path, "watcher = graphtrace.watch('out')" + ALLOCATING_THREADS + forks)
    assert (result.returncode, result.stdout) == (7, "done\n"), result.stderr
    assert report_of(tmp_path / "out")["leaks"] == []


@pytest.mark.stress
@pytest.mark.parametrize("ending", ["", "watcher.stop(); time.sleep(0.1)"])
def test_threads_that_outlive_the_tracer_or_the_interpreter(tmp_path, ending):
    # These allocate under the GIL: torch itself aborts if an op wants it back after shutdown.
    threads = ALLOCATING_THREADS.replace("torch.ones(", "torch.UntypedStorage(").replace(
        ".add_(1)", ""
    )
    result = run_job(tmp_path, f"watcher = graphtrace.watch('out'){threads}train(5)\n{ending}")
    assert (result.returncode, result.stdout) == (7, "done\n"), result.stderr


@contextlib.contextmanager
def running_job(folder, loop):
    source = JOB + f"graphtrace.watch('out')\ntrain(100)\nprint(flush=True)\nwhile True: {loop}"
    command = [sys.executable, write(folder, source)]
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE) as job:
        try:
            job.stdout.readline()
            yield job
        finally:
            job.kill()


def test_after_sigkill_the_directory_has_recent_lines_and_the_last_capture(tmp_path):
    with running_job(tmp_path, "time.sleep(1)") as job:
        wait_until(lambda: status_in(tmp_path / "out").get("by_line"))
        wait_until(lambda: status_in(tmp_path / "out")["by_line"][0]["bytes"] == 25 * MIB)
        wait_until(lambda: list(tmp_path.glob("out/*.snapshot")))
        job.send_signal(signal.SIGKILL)
    report = report_of(tmp_path / "out")
    assert (report["by_line"][0]["line"], report["by_line"][0]["bytes"]) == (9, 25 * MIB)
    assert first_paths(report["leaks"]) == ["train.kept[*]"]
    assert "as a killed process does" in report["notes"][0]
    assert graphtrace.load(*tmp_path.glob("out/*.snapshot")).holders[0].paths == ["train.kept[*]"]
    assert "no running job" in cli("dump", tmp_path / "out").stderr


@pytest.mark.slow
@pytest.mark.parametrize("loop", ["time.sleep(100)", "optimizer.step()"], ids=["idle", "stepping"])
def test_dump(tmp_path, loop):
    with running_job(tmp_path, loop) as job:
        wait_until(lambda: status_in(tmp_path / "out"))
        result = cli("dump", tmp_path / "out")
        assert (result.returncode, job.poll()) == (0, None), result.stderr
    assert graphtrace.load(result.stdout.strip()).freed_by("train.kept") == 25 * MIB


def test_dump_cannot_harm_a_process_that_took_over_the_pid(tmp_path):
    run_job(tmp_path, "graphtrace.watch('out')")
    (status,) = tmp_path.glob("out/*.status.json")
    with subprocess.Popen(["sleep", "60"]) as bystander:
        taken = {"pid": bystander.pid, "finished": False}
        status.write_text(json.dumps(json.loads(status.read_text()) | taken))
        result = cli("dump", tmp_path / "out", "--timeout", "0.5")
        assert (result.returncode, bystander.poll()) == (2, None)
        bystander.kill()


@pytest.mark.slow
def test_disk_use_is_bounded(tmp_path):
    run_job(tmp_path, "for _ in range(8): graphtrace.watch('out').stop()")
    assert len(os.listdir(tmp_path / "out")) == 5 * 3


LIMITED = """
import resource, torch
model = torch.nn.Linear(8, 8)
optimizer = torch.optim.SGD(model.parameters())
pages = int(open("/proc/self/statm").read().split()[0])
resource.setrlimit(resource.RLIMIT_AS, (pages * 4096 + (1 << 30), resource.RLIM_INFINITY))
"""


@pytest.mark.parametrize(
    ("verdict", "loop"),
    [
        ("leak", "history.append(torch.empty(1 << 24))"),
        ("step", "small = torch.empty(1 << 24); large = torch.empty(1 << 34)"),
    ],
    ids=["leak", "step"],
)
def test_out_of_memory_on_the_cpu(tmp_path, verdict, loop):
    source = f"def main():\n  history = []\n  while True:\n    optimizer.step(); {loop}\nmain()"
    result, report = run_and_report(tmp_path, LIMITED + source)
    assert result.returncode == 1
    assert "DefaultCPUAllocator: can't allocate memory" in result.stderr
    facts = report["out_of_memory"]
    assert (facts["verdict"], facts["failed_at"]["line"], facts["lines"][0]["line"]) == (
        verdict,
        10,
        10,
    )
    assert first_paths(report["leaks"]) == ["train.main().history[*]"] * (verdict == "leak")


def test_watch_reports_an_uncaught_out_of_memory_error(tmp_path):
    result = run_job(tmp_path, "graphtrace.watch('out')\ntrain(2)\ntorch.empty(1 << 50)")
    assert result.returncode == 1
    assert "one step that is too big" in " ".join(result.stderr.split())
