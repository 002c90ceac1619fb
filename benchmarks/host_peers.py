"""graphtrace, memray and tracemalloc on the host-memory programs of tests/jobs."""

import json
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass

from benchmarks import jobs

TRACEMALLOC = """
import json, os, runpy, sys, tracemalloc, torch, torch._dynamo
sys.argv = sys.argv[1:]
tracemalloc.start(25)
names = runpy.run_path(sys.argv[0], run_name="__main__")
own = tracemalloc.Filter(True, sys.argv[0], all_frames=True)
kept = tracemalloc.take_snapshot().filter_traces([own])
print(json.dumps(sum(trace.size for trace in kept.traces)), flush=True)
os._exit(0)
"""
MEMRAY = """
import json, os, runpy, sys, memray, torch, torch._dynamo
sys.argv = sys.argv[1:]
with memray.Tracker("trace"):
    names = runpy.run_path(sys.argv[0], run_name="__main__")
kept = memray.FileReader("trace").get_leaked_allocation_records()
own = (each for each in kept if any(frame[1] == sys.argv[0] for frame in each.stack_trace()))
print(json.dumps(sum(each.size for each in own)), flush=True)
os._exit(0)
"""
PEERS = {"memray": MEMRAY, "tracemalloc": TRACEMALLOC}


@dataclass
class Score:
    share: float  # of the growth: with a cause, or for a peer, at a line of the script
    seconds: float


def score(job: jobs.Job) -> dict[str, Score]:
    started = time.monotonic()
    report = jobs.run(job).report
    assert report.host
    found = {"graphtrace": Score(jobs.explained_share(report), time.monotonic() - started)}
    for name, code in PEERS.items():
        with tempfile.TemporaryDirectory() as folder:
            command, started = [sys.executable, "-c", code, *job.command()], time.monotonic()
            printed = subprocess.check_output(command, cwd=folder, env=job.environment())
        found[name] = Score(json.loads(printed) / report.host.growth, time.monotonic() - started)
    return found


def measure() -> dict[str, dict[str, dict[str, float]]]:
    scores = {job.name: score(job) for job in jobs.JOBS if job.name.startswith("host.")}
    return {
        name: {tool: vars(each) for tool, each in tools.items()} for name, tools in scores.items()
    }
