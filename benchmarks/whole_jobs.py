"""What watching costs a whole job: start-up, captures and the report are all counted."""

import gc
import logging
import multiprocessing
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.jobs import JOBS
from benchmarks.processes import in_new_process
from graphtrace.model import processes

MIB = 1 << 20
TIMED_JOBS = ("verdict.lightning_auroc", "verdict.generate")
PEAK, COPY = "the job's peak, MiB", "one copy's own memory, MiB"
RANKS, STEP_SECONDS = 64, 0.05
PAIRS = 5

LONG_JOB = """
import sys, torch
from benchmarks.workloads import transformer
step, kept = transformer("cpu"), []
for _ in range(int(sys.argv[1])):
    step()
    kept.append(torch.ones(int(sys.argv[2])))
"""


WORKERS_JOB = """
import torch
class Data(torch.utils.data.Dataset):
    def __len__(self): return 400_000
    def __getitem__(self, index): return torch.randn(256)
if __name__ == "__main__":
    model = torch.nn.Linear(256, 256)
    optimizer = torch.optim.SGD(model.parameters())
    for batch in torch.utils.data.DataLoader(Data(), 64, num_workers=16):
        optimizer.zero_grad()
        model(batch).mean().backward()
        optimizer.step()
"""


def wall_ratio(words: list[str], environment: dict[str, str], pairs: int) -> float:
    """Under `graphtrace run` over plain python: the median of pairs, in alternating order."""

    def seconds(*runner: str) -> float:
        with tempfile.TemporaryDirectory() as folder:
            started, command = time.perf_counter(), [sys.executable, *runner, *words]
            subprocess.run(command, cwd=folder, env=environment, capture_output=True, check=True)
            return time.perf_counter() - started

    runners = [(), ("-m", "graphtrace", "run")]
    rounds = [{r: seconds(*r) for r in runners[:: (-1) ** at]} for at in range(pairs)]
    return statistics.median(each[runners[1]] / each[runners[0]] for each in rounds)


def long_job_ratio(seconds: float, leaks: bool, pairs: int) -> float:
    steps = round(seconds / in_new_process(_transformer_step_seconds))
    environment = os.environ | {
        "OMP_NUM_THREADS": "1",
        "PYTHONPATH": str(Path(__file__).parents[1]),
    }
    with tempfile.TemporaryDirectory() as folder:
        source = LONG_JOB if leaks else LONG_JOB.replace("kept.append", "")
        (script := Path(folder, "train.py")).write_text(source)
        return wall_ratio([str(script), str(steps), str(MIB // 4)], environment, pairs)


def workers_ratio(pairs: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        (script := Path(folder, "train.py")).write_text(WORKERS_JOB)
        return wall_ratio([str(script)], os.environ | {"OMP_NUM_THREADS": "1"}, pairs)


def _transformer_step_seconds() -> float:
    from benchmarks.overhead import Batch

    return Batch("transformer", "cpu").seconds()


def leak_beside_lists(lists: int, watched: bool, follow_copies: bool = False) -> dict[str, float]:
    """A leaking loop of short steps, in a process with this many other objects."""
    import torch

    import graphtrace

    gc.disable()
    objects = [[at] for at in range(lists)]
    started = time.perf_counter()
    gc.collect()
    collection = time.perf_counter() - started
    model, kept = torch.nn.Linear(64, 64), []
    optimizer, longest = torch.optim.SGD(model.parameters()), 0.0
    copies = _Copies() if follow_copies else None  # which takes a core, so not while timing
    logging.getLogger("graphtrace").disabled = True
    with tempfile.TemporaryDirectory() as folder:
        watcher = graphtrace.watch(folder) if watched else None
        for at in range(4000):
            started = time.perf_counter()
            kept.append(model(torch.randn(64, 64)).sum())
            optimizer.step()
            longest = max(longest, time.perf_counter() - started) if at else 0
            time.sleep(0.002)
        if watcher:
            watcher.stop()
            assert watcher.leaks and objects
    report = watcher and watcher.report
    return {
        "longest step, ms": 1000 * longest,
        "longest capture, ms": 1000 * report.processes[0].longest_pause if report else 0,
        "one gc.collect(), ms": 1000 * collection,
        PEAK: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024,
        COPY: copies.finish() / MIB if copies else 0,
    }


class _Copies:
    """Follows the private memory of this process's children, from another process."""

    def __init__(self) -> None:
        context = multiprocessing.get_context("spawn")
        self._most, self._done = context.Value("q", 0), context.Event()
        self._process = context.Process(target=self._follow, args=(os.getpid(),))
        self._process.start()

    def _follow(self, job: int) -> None:
        while not self._done.wait(0.05):
            for pid in {int(name) for name in os.listdir("/proc") if name.isdigit()}:
                if pid != os.getpid() and (stat := processes.stat(pid)) and stat.parent == job:
                    rows = map(bytes.split, processes.read(pid, "smaps_rollup").splitlines())
                    own = sum(int(row[1]) << 10 for row in rows if row[0] == b"Private_Dirty:")
                    self._most.value = max(self._most.value, own)

    def finish(self) -> int:
        self._done.set()
        self._process.join()
        return int(self._most.value)


def one_rank(rank: int, steps: int) -> list[float]:
    """How long each step was paused for. The rank's leak has its own size and start.

    It counts the thread's own time, since here many ranks share the cores that each would have.
    """
    import torch

    import graphtrace

    gc.disable()  # a full collection pauses a job whether or not it is watched
    logging.getLogger("graphtrace").disabled = True
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(RANKS))
    optimizer, kept, pauses = torch.optim.SGD([torch.nn.Parameter(torch.ones(1))]), [], []
    with tempfile.TemporaryDirectory() as folder, graphtrace.watch(folder):
        for step in range(steps):
            started = time.thread_time()
            if step >= 3 * rank:
                kept.append(torch.empty((RANKS + rank) << 10))
            optimizer.step()
            pauses.append(time.thread_time() - started)
            time.sleep(STEP_SECONDS)
    usual = statistics.median(pauses)
    return [
        each - usual if step and each > usual + 0.004 else 0 for step, each in enumerate(pauses)
    ]


def synchronous_ranks(seconds: float, at_once: int = 16) -> float:
    """Ranks run a few at a time. In the simulation, each step waits for its slowest rank."""
    steps = round(seconds / STEP_SECONDS)
    with ThreadPoolExecutor(at_once) as pool:
        ranks = list(pool.map(lambda rank: in_new_process(one_rank, rank, steps), range(RANKS)))
    return 1 + sum(map(max, zip(*ranks, strict=True))) / (steps * STEP_SECONDS)


def measure(seconds: float) -> dict[str, dict[str, float]]:
    ratios = {
        job.run: wall_ratio(job.command(), job.environment(), PAIRS)
        for job in JOBS
        if job.name in TIMED_JOBS
    }
    for leaks, name in ((False, "healthy"), (True, "leaking")):
        ratios[f"a {name} transformer, {seconds:g} s"] = long_job_ratio(seconds, leaks, PAIRS)
    ratios["16 DataLoader workers"] = workers_ratio(PAIRS)
    ratios[f"{RANKS} synchronous ranks, simulated, {2 * seconds:g} s"] = synchronous_ranks(
        2 * seconds
    )
    found = {"Wall time, watched over plain": ratios}
    for millions in (4, 10):
        plain, watched = (in_new_process(leak_beside_lists, millions * 10**6, w) for w in (0, 1))
        watched["the job's peak, MiB added"] = watched.pop(PEAK) - plain[PEAK]
        watched[COPY] = in_new_process(leak_beside_lists, millions * 10**6, True, True)[COPY]
        found[f"A leak beside {millions} million lists"] = watched
    return found
