"""Scores `graphtrace profile` on the programs of tests/jobs/peaks, against torch's own figures."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.processes import in_new_process
from tests import cuda_double

CASES = sorted((Path(__file__).parents[1] / "tests" / "jobs" / "peaks").glob("*.py"))
TOLERANCE, SHARE_OF_FIX = 0.01, 0.9
MEASURE = """
import gc, os, runpy, sys, torch
for file in sys.argv[1:]:
    gc.collect()
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.init()
    torch.cuda.reset_peak_memory_stats()
    runpy.run_path(file, run_name="__main__")
    print("peak", torch.cuda.memory_stats()["requested_bytes.all.peak"], flush=True)
os._exit(0)
"""


def without(source: str, mark: str) -> str:
    kept = [line for line in source.splitlines() if not line.endswith(f"# {mark}")]
    return "".join(line.removesuffix("  # fix").removesuffix("  # fault") + "\n" for line in kept)


def mistakes(case: Path) -> list[str]:
    with tempfile.TemporaryDirectory() as name:
        folder, source = Path(name), case.read_text()
        (folder / "by_hand.py").write_text(without(source, "fault"))
        for file in ("before.py", "program.py"):
            (folder / file).write_text(without(source, "fix"))
        _python(folder, "-m", "graphtrace", "profile", "--format=json", "-o", "out", "program.py")
        profile = json.loads((folder / "out").read_text())
        if profile["patch"]:
            subprocess.run(
                ["patch", "-sp1"], input=profile["patch"].encode(), cwd=folder, check=True
            )
        lines = _python(folder, "-c", MEASURE, "by_hand.py", "before.py", "program.py").splitlines()
        by_hand, before, after = (int(line[5:]) for line in lines if line.startswith("peak "))
        outputs = {in_new_process(output_of, folder / each) for each in ("before.py", "program.py")}
    checks = {
        f"peak {profile['peak_bytes']}, not {before}": _is_near(profile["peak_bytes"], before),
        f"predicted {profile['patched_peak_bytes']}, measured {after}": _is_near(
            profile["patched_peak_bytes"], after
        ),
        f"the patch reaches {after}, not {by_hand}": before - after
        >= SHARE_OF_FIX * (before - by_hand),
        "the patch changes the output": len(outputs) == 1,
    }
    return [mistake for mistake, is_right in checks.items() if not is_right]


def output_of(program: Path) -> str:
    """On the CPU, since the double computes nothing. Use once in a process."""
    import contextlib
    import io
    import runpy

    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    os.chdir(program.parent)
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        runpy.run_path(str(program), run_name="__main__")
    return printed.getvalue()


def _is_near(claimed: int, true: int) -> bool:
    return abs(claimed - true) <= TOLERANCE * true


def _python(folder: Path, *words: str) -> str:
    environment = os.environ | cuda_double.limited(4000) | {"OMP_NUM_THREADS": "1"}
    command = [sys.executable, *words]
    return subprocess.run(
        command, cwd=folder, env=environment, capture_output=True, text=True
    ).stdout
