import functools
import gc
import importlib
import json
import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import graphtrace
from benchmarks.processes import in_new_process
from benchmarks.scoring import imported
from graphtrace.runtime.native.loader import extension
from graphtrace.supervisor.merge import report_on

ROOT = Path(__file__).parents[2]
KIB, MIB = 1 << 10, 1 << 20


def live_bytes():
    """As counted by the allocator hooks, which share no code with the analysis."""
    return extension().live_bytes()


def collect():
    while gc.collect():
        pass


def next_line():
    return sys._getframe(1).f_lineno + 1


def call_undecorated(module, name, arguments):
    return getattr(importlib.import_module(module), name).__wrapped__(**arguments)


def isolated(test):
    """Runs the test in a new process, where no other test's tensors are alive."""

    @functools.wraps(test)
    def wrapper(**arguments):
        __tracebackhide__ = True
        in_new_process(call_undecorated, test.__module__, test.__name__, arguments)

    return wrapper


def diagnose(source):
    """find_leaks on the program's step(). Use once in a process."""
    gc.collect()
    with imported(source) as program:
        return graphtrace.find_leaks(program.step).to_dict()


def write(folder, source, name="train.py"):
    path = folder / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textwrap.dedent(source))
    return path


def python(*arguments, cwd=None, env=None, timeout=600, executable=sys.executable):
    return subprocess.run(
        [executable, *map(str, arguments)],
        cwd=cwd,
        env={**os.environ, "OMP_NUM_THREADS": "1", **(env or {})},
        capture_output=True,
        text=True,
        timeout=timeout,
    )


def cli(*arguments, **options):
    return python("-m", "graphtrace", *arguments, **options)


def report_of(folder):
    return report_on(folder).to_dict()


def run_and_report(folder, source, *options, env=None):
    """`graphtrace run` on the source: the finished process, and the JSON report."""
    result = cli("run", "-o", folder / "out", *options, write(folder, source), cwd=folder, env=env)
    assert "internal error" not in result.stderr, result.stderr
    return result, report_of(folder / "out")


def first_paths(findings):
    return [finding["paths"][0] for finding in findings]


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return result


def status_in(folder):
    return next((json.loads(each.read_text()) for each in folder.glob("*.status.json")), {})
