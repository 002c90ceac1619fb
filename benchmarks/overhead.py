"""Step time with each tool on, over step time with it off, from interleaved batches."""

import contextlib
import importlib.util
import random
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

import graphtrace
from benchmarks.processes import Worker
from benchmarks.workloads import WORKLOADS, Step
from graphtrace.runtime import tracing
from graphtrace.runtime.native.loader import extension

Mode = Callable[[], contextlib.AbstractContextManager[object]]
Ratio = dict[str, float]  # the median, and its 95% interval
BATCH_SECONDS, SHORT_STEP_SECONDS = 0.02, 0.05
FEWEST_ROUNDS = 7
SETTLING_STEPS, SETTLING_SECONDS = 12, 0.05


def ratio_of(samples: list[float]) -> Ratio:
    """The interval is the sign test's, which assumes nothing of the noise."""
    ordered = sorted(samples)
    edge = max(0, int(len(ordered) / 2 - 0.98 * len(ordered) ** 0.5))
    return {"ratio": statistics.median(ordered), "low": ordered[edge], "high": ordered[-1 - edge]}


class Batch:
    def __init__(self, workload: str, device: str) -> None:
        self._step: Step = WORKLOADS[workload](device)
        self._wait = torch.cuda.synchronize if device == "cuda" else lambda: None
        self._count, self._settling = 2, 1
        self.seconds()
        step = self.seconds()
        self._count = max(round(BATCH_SECONDS / step), 2 if step < SHORT_STEP_SECONDS else 1)
        self._settling = min(SETTLING_STEPS, int(SETTLING_SECONDS / step))

    def seconds(self) -> float:
        """For one step. Starting a tool empties the CPU's caches and branch predictors, which
        takes about ten short steps to undo. Those run first, and under the same stack."""
        for count in (self._settling, self._count):
            started = time.perf_counter()
            for _ in range(count):
                self._step()
            self._wait()
        return (time.perf_counter() - started) / self._count


def compare(batch: Batch, modes: dict[str, Mode], seconds: float) -> dict[str, Ratio]:
    def timed(mode: Mode) -> float:
        with mode():  # what a tool does as it starts and stops is not counted
            return batch.seconds()

    modes = {"off": contextlib.nullcontext, **modes}
    for mode in modes.values():
        timed(mode)
    rounds: list[dict[str, float]] = []
    order, deadline = random.Random(0), time.monotonic() + seconds
    while len(rounds) < FEWEST_ROUNDS or time.monotonic() < deadline:
        rounds.append({name: timed(modes[name]) for name in order.sample([*modes], len(modes))})
    return {name: ratio_of([r[name] / r["off"] for r in rounds]) for name in [*modes][1:]}


def peers(device: str, folder: Path) -> dict[str, Mode]:
    @contextlib.contextmanager
    def history(**options: Any) -> Iterator[None]:
        torch.cuda.memory._record_memory_history(**options)
        yield
        torch.cuda.memory._record_memory_history(None)

    found: dict[str, Mode] = {
        "torch.profiler": lambda: torch.profiler.profile(
            activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True
        ),
    }
    if importlib.util.find_spec("memray"):
        import memray

        file = memray.FileDestination(folder / "memray", overwrite=True)
        found["memray"] = lambda: memray.Tracker(destination=file)
    if device == "cuda":
        found |= {"history, Python": lambda: history(stacks="python"), "history": history}
    return found


def measure(workload: str, device: str, seconds: float, on_double: bool) -> dict[str, Any]:
    torch.backends.cudnn.enabled = not on_double  # it needs a real GPU
    batch = Batch(workload, device)
    with tempfile.TemporaryDirectory() as folder:
        ratios = _watched(batch, Path(folder), seconds / 2)
        ours: dict[str, Mode] = {"light": graphtrace.trace, "deep": lambda: graphtrace.trace(True)}
        ratios |= compare(batch, ours, seconds / 4)
        milliseconds = 1000 * statistics.median(batch.seconds() for _ in range(5))
        # Last, since some leave hooks behind.
        ratios |= compare(batch, peers(device, Path(folder)), seconds / 4)
    return {"milliseconds": milliseconds, "ratios": ratios}


def _watched(batch: Batch, folder: Path, seconds: float) -> dict[str, Ratio]:
    """One watcher lives throughout, as in a job, and only its tracing is switched.

    Its thread runs in the untraced batches too, so that thread's share of a core is added. Its
    captures are not: here only the switching prompts them, and whole_jobs.py times real ones.
    """
    with graphtrace.watch(folder):
        started = time.monotonic()
        tracing.stop()
        extension().pause_watching(True)
        ratios = compare(
            batch, {"control": contextlib.nullcontext, "watcher": graphtrace.trace}, seconds
        )
        tasks = Path("/proc/self/task").iterdir()
        thread = next(each for each in tasks if (each / "comm").read_text() == "graphtrace\n")
        busy = int((thread / "schedstat").read_text().split()[0]) / 1e9
        share = busy / (time.monotonic() - started)
    return ratios | {"watcher": {key: each + share for key, each in ratios["watcher"].items()}}


def after_stop(device: str, seconds: float, pairs: int = 8) -> dict[str, Ratio]:
    """Against processes that never loaded the extension. Each process gives one sample."""
    samples: dict[str, list[float]] = {"control": [], "stopped": []}
    for _ in range(pairs):
        with Worker() as plain, Worker() as control, Worker() as stopped:
            workers = {"off": plain, "control": control, "stopped": stopped}
            for name, worker in workers.items():
                worker.call(_prepare, device, name == "stopped")
            rounds, deadline = [], time.monotonic() + seconds / pairs
            while time.monotonic() < deadline:
                rounds.append({name: worker.call(_time) for name, worker in workers.items()})
        for name, found in samples.items():
            found.append(statistics.median(each[name] / each["off"] for each in rounds))
    return {name: ratio_of(found) for name, found in samples.items()}


_prepared: list[Batch] = []


def _prepare(device: str, trace_first: bool) -> None:
    _prepared.append(Batch("tiny ops", device))
    if trace_first:
        with graphtrace.trace(deep=True):
            _time()


def _time() -> float:
    return _prepared[0].seconds()
