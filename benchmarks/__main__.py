"""Runs the suite, prints its tables, and writes results.json and overhead.png."""

import argparse
import json
import os
import platform
from pathlib import Path
from typing import Any

import torch

from benchmarks import (
    commands,
    host_peers,
    jobs,
    overhead,
    peaks,
    peer_scoring,
    scale,
    scoring,
    sizes,
    tables,
    whole_jobs,
)
from benchmarks.processes import in_new_process
from benchmarks.workloads import NEED_REAL_KERNELS, WORKLOADS
from graphtrace.runtime.native.loader import extension
from tests import cuda_double

PARTS = ("overhead", "jobs", "scale", "commands", "verdicts", "accuracy", "host", "fit")
SMALL, LARGE = 100_000, 1_000_000
DOUBLE = "the CUDA test double (torch's allocator, no GPU)"


def run_overhead(options: argparse.Namespace, hardware: str) -> dict[str, Any]:
    skipped = NEED_REAL_KERNELS if hardware == DOUBLE else ()
    arguments = options.device, options.seconds
    return {
        "workloads": {
            name: in_new_process(overhead.measure, name, *arguments, hardware == DOUBLE)
            for name in options.workload or WORKLOADS
            if name not in skipped
        },
        "after stop": overhead.after_stop(*arguments),
    }


def run_scale(options: argparse.Namespace, hardware: str) -> dict[str, Any]:
    page = in_new_process(scale.html_page, LARGE)
    traced, plain = (in_new_process(scale.allocation_bytes, LARGE, each) for each in (True, False))
    return {
        "snapshot": {
            heap: [in_new_process(scale.snapshot_cost, heap, count) for count in (SMALL, LARGE)]
            for heap in scale.HEAPS
        },
        "operations": {
            heap: in_new_process(scale.operations, heap, LARGE)
            for heap in ("node chain", "kept graphs", "tensors")
        },
        "a million tensors": {
            "tracer's bytes for each": (traced - plain) / LARGE,
            "HTML bytes": len(page.encode()),
            "seconds to open the HTML": commands.browser_seconds(page),
            "objgraph's seconds for one chain": in_new_process(scale.objgraph_seconds, LARGE),
        },
    }


def run_commands(options: argparse.Namespace, hardware: str) -> dict[str, Any]:
    return {"Seconds": commands.command_seconds()}


def run_jobs(options: argparse.Namespace, hardware: str) -> dict[str, Any]:
    return whole_jobs.measure(options.seconds)


def run_verdicts(options: argparse.Namespace, hardware: str) -> dict[str, Any]:
    return {job.name: jobs.mistakes(job) for job in jobs.JOBS} | {
        f"peaks.{case.stem}": peaks.mistakes(case) for case in peaks.CASES
    }


def run_accuracy(options: argparse.Namespace, hardware: str) -> dict[str, Any]:
    scorers = {
        "find_leaks": scoring.score_graphtrace,
        "run": scoring.score_run,
        "watch": scoring.score_watch,
        "objgraph": peer_scoring.score_objgraph,
        "memray": peer_scoring.score_memray,
    }
    return {
        tool: {case.stem: in_new_process(score, case) for case in scoring.CORPUS}
        for tool, score in scorers.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--only", choices=PARTS, action="append", help="default: all, on the CPU")
    parser.add_argument("--workload", choices=WORKLOADS, action="append")
    parser.add_argument("--seconds", type=float, default=40, help="for each workload")
    parser.add_argument("-o", "--output", type=Path, default=Path("benchmarks/out"))
    options = parser.parse_args()
    if options.device == "cuda" and not torch.version.cuda:
        parser.error("--device cuda needs a CUDA build of torch")

    extension()
    hardware = "the CPU"
    if options.device == "cuda":
        hardware = gpu.name if (gpu := cuda_double.gpu()) else DOUBLE
        os.environ.update(cuda_double.environment())  # before the first worker starts
    results: dict[str, Any] = {
        "hardware": hardware,
        "setting": f"Python {platform.python_version()}, torch {torch.__version__}, "
        f"{len(os.sched_getaffinity(0))} {platform.machine()} cores",
    }
    print(f"On {hardware}: {results['setting']}\n", flush=True)
    options.output.mkdir(parents=True, exist_ok=True)
    functions = [run_overhead, run_jobs, run_scale, run_commands, run_verdicts, run_accuracy]
    functions += [lambda *_: host_peers.measure(), lambda *_: sizes.measure()]
    runners = dict(zip(PARTS, functions, strict=True))
    for part in options.only or (PARTS if options.device == "cpu" else PARTS[:1]):
        results[part] = runners[part](options, hardware)
        print(tables.RENDERERS[part](results[part]), end="\n\n", flush=True)
        (options.output / "results.json").write_text(json.dumps(results, indent=1))
    if "overhead" in results:
        from benchmarks.plot import draw

        draw(results, options.output / "overhead.png")


if __name__ == "__main__":
    main()
