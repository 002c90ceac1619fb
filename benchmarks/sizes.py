"""Scores `fit` and the remedies on the models of tests/jobs/sizes, against what really happens."""

import contextlib
import functools
import gc
import os
import runpy
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

import graphtrace
from benchmarks.processes import Zygote
from graphtrace.cli import trial
from graphtrace.model.peak import Remedy, Trade
from graphtrace.scaling.search import Search
from graphtrace.scaling.trace import Run
from tests import cuda_double

SCRIPT = Path(__file__).parents[1] / "tests" / "jobs" / "sizes" / "models.py"
CARDS = (512, 1024, 2048)  # MiB
STEPS = 8
# The size at which each model's remedies are tried.
SIZES = {"gpt": 16, "gpt_by_length": 384, "llama": 16, "llama_lora": 16, "encoder": 24}
SIZES |= {"resnet": 48, "convnet": 12, "mlp": 2048, "lstm": 64}
MODELS = [*SIZES, "unrolled_gru", "inference"]
PRELOADED = ["torchvision", "peft", "benchmarks.sizes", "transformers.models.llama.modeling_llama"]


@dataclass
class FitScore:
    model: str
    card: int
    largest: int
    true_largest: int
    ran: bool  # at `largest`
    peak_error: float
    tracker_error: float | None  # MemTracker's, where it works


@dataclass
class RemedyScore:
    model: str
    kind: Trade
    code: str
    before: int
    predicted: int
    measured: int

    @property
    def error(self) -> float:
        return self.predicted / self.measured - 1


def on_the_double() -> Zygote:
    return Zygote(cuda_double.card(2 * max(CARDS)) | {"TORCH_CPP_LOG_LEVEL": "ERROR"}, PRELOADED)


def _build(name: str, **changes: Any) -> Any:
    return runpy.run_path(str(SCRIPT))["build"](name, **changes)


def _record(card: int, name: str, n: int, folder: Path) -> None:
    os.environ["CUDA_DOUBLE_MIB"] = str(card)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    trial.record(folder, 4, False, [str(SCRIPT), name, str(n)])


def true_peak(card: int, name: str, n: int) -> int | None:
    """By the allocator's own count. None if it runs out."""
    os.environ["CUDA_DOUBLE_MIB"] = str(card)
    with contextlib.suppress(torch.OutOfMemoryError):
        step = _build(name)[-1]
        for _ in range(STEPS):
            step(n)
        return int(torch.cuda.memory_stats()["requested_bytes.all.peak"])
    return None


def tracker_peak(name: str, n: int) -> int | None:
    """It is given the real tensors, since models cannot be moved under fake ones."""
    from torch.distributed._tools.mem_tracker import MemTracker

    with contextlib.suppress(RuntimeError):
        model, optimizer, step = _build(name)
        tracker = MemTracker()
        tracker.track_external(*filter(None, [model, optimizer]))
        with tracker:
            for _ in range(2):
                step(n)
                tracker.reset_mod_stats()
        return max(each["Total"] for each in tracker.get_tracker_snapshot("peak").values())
    return None


def score_fit(double: Zygote, name: str, card: int, with_tracker: bool = True) -> FitScore:
    def run(n: int) -> Run:
        with tempfile.TemporaryDirectory() as folder:
            with contextlib.suppress(RuntimeError):  # it ends its process
                double.call(_record, card, name, n, Path(folder))
            return trial.result(Path(folder), n, "")

    found = Search(run, None, ()).result()
    peak = functools.cache(lambda n: double.call(true_peak, card, name, n))
    # Past the size whose live bytes alone fill the card, nothing runs.
    spare = (card << 20) - found.peak_bytes
    slope = found.bytes_per_item + 2 * found.largest * found.bytes_per_item_squared
    stride = max(found.largest // 200, 1)
    larger = range(found.largest + int(spare / slope), found.largest, -stride)
    true_largest = next((n for n in larger if peak(n)), found.largest)
    measured = peak(found.largest)
    tracked = with_tracker and double.call(tracker_peak, name, found.largest)
    return FitScore(
        *(name, card, found.largest, true_largest, bool(measured)),
        found.peak_bytes / measured - 1 if measured else 1,
        tracked / measured - 1 if tracked and measured else None,
    )


def _applied(name: str, remedy: Remedy) -> Any:
    """The step, with the remedy's own code wherever that needs no editing."""
    changes: dict[str, Any] = {}
    if remedy.kind == Trade.PRECISION:
        changes["context"] = lambda: eval(remedy.code.removeprefix("with ").removesuffix(":"))
    elif remedy.kind == Trade.OPTIMIZER:
        lean = functools.partial(torch.optim.AdamW, foreach=False)
        changes["make_optimizer"] = torch.optim.Adafactor if remedy.changes_results else lean
    model, _, step = _build(name, **changes)
    if remedy.kind == Trade.CHECKPOINT and "block.forward" in remedy.code:
        exec(remedy.code, {"model": model})
    elif remedy.kind == Trade.CHECKPOINT:

        def forward(x: object) -> object:
            exec(remedy.code, names := {"model": model, "x": x, "checkpoint": checkpoint})
            return names.pop("x")

        model.__dict__["_call_impl"] = forward
    for module in model.modules():
        module.fused, module.chunked = (
            remedy.kind == e for e in (Trade.ATTENTION, Trade.CHUNKED_LOSS)
        )
    return step


def score_remedies(name: str, n: int | None = None, memory: int | None = None) -> list[RemedyScore]:
    """Call it in a process of its own."""
    n = n or SIZES[name]
    found = graphtrace.profile(functools.partial(_build(name)[-1], n), memory=memory)

    def scores() -> Iterator[RemedyScore]:
        for each in found.remedies:
            if each.kind != Trade.CHUNKED_LOSS or name.startswith("gpt"):
                after = _peak_of(functools.partial(_applied(name, each), n))
                yield RemedyScore(
                    name, each.kind, each.code, found.peak_bytes, each.peak_bytes, after
                )

    return list(scores())


def _peak_of(step: Any) -> int:
    gc.collect()
    return graphtrace.profile(step).peak_bytes


def measure() -> dict[str, list[dict[str, Any]]]:
    with on_the_double() as double:
        fits = [score_fit(double, name, card) for name in MODELS for card in CARDS]
        remedies = [each for name in SIZES for each in double.call(score_remedies, name)]
    return {
        "fits": list(map(vars, fits)),
        "remedies": [vars(e) | {"error": e.error} for e in remedies],
    }
