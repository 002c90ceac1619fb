"""One run of the user's script for `graphtrace fit`: the process that has it, and how it starts."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

import numpy as np

from graphtrace.cli.program import Program
from graphtrace.errors import FitError, GraphtraceError, TrialFailed
from graphtrace.model.records import from_json, to_json
from graphtrace.runtime import errors, script, tracing
from graphtrace.runtime.trial import Trial
from graphtrace.scaling.trace import Conditions, End, Run, Trace

PLACEHOLDER = "{n}"
COLUMNS = ("size", "born", "died", "site", "steps")
TRACE, CONDITIONS, PROBLEM = "trace.npz", "conditions.json", "problem"
LAST_BYTES, LAST_LINES = 1 << 14, 15


def run(program: Program, n: int, steps: int) -> Run:
    words = [each.replace(PLACEHOLDER, str(n)) for each in program.words]
    with tempfile.TemporaryDirectory(prefix="graphtrace-fit-") as name:
        folder = Path(name)
        own = [__name__, name, str(steps), "module" if program.is_module else "script"]
        command = replace(program, words=own + words, is_module=True).command_line()
        with open(folder / "output", "w+b") as output:
            status = _wait(command, output.fileno())
            output.seek(max(output.seek(0, os.SEEK_END) - LAST_BYTES, 0))
            last_lines = output.read().decode(errors="replace").splitlines()[-LAST_LINES:]
        return result(folder, n, "\n".join(last_lines) or f"it ended with status {status}")


def result(folder: Path, n: int, output: str) -> Run:
    if (folder / PROBLEM).exists():
        raise FitError((folder / PROBLEM).read_text())
    if not (folder / CONDITIONS).exists():
        raise TrialFailed(n, output)
    conditions = from_json(Conditions, json.loads((folder / CONDITIONS).read_text()))
    with np.load(folder / TRACE) as columns:
        return Run(Trace(*(columns[each] for each in COLUMNS)), conditions)


def _wait(command: list[str], output: int) -> int:
    """In a session of its own, so that its workers end with it."""
    with subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, start_new_session=True
    ) as process:
        try:
            return process.wait()
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def record(folder: Path, steps: int, is_module: bool, words: list[str]) -> None:
    """Runs the script in this process, which it ends."""
    trials: list[Trial] = []
    pid = os.getpid()

    def give_up(problem: str) -> NoReturn:
        (folder / PROBLEM).write_text(problem)
        os._exit(1)

    def stop(end: End) -> None:
        if os.getpid() == pid:
            found = trials[0].finish(end)
            np.savez(folder / TRACE, **{each: getattr(found.trace, each) for each in COLUMNS})
            (folder / CONDITIONS).write_text(json.dumps(to_json(found.conditions)))
            os._exit(0)  # no `finally` of the script's may save a model that is a few steps old

    def start() -> None:
        try:
            tracing.start()
        except GraphtraceError as error:
            give_up(str(error))
        trials.append(Trial(has_blocks=False, stop=stop))
        tracing.set_step_listener(lambda step: stop(End.STEPS) if step >= steps else None)

    error = script.execute(words, is_module, start)
    if trials and errors.is_out_of_memory(error):
        stop(End.OUT_OF_MEMORY)
    if errors.is_failure(error):
        sys.exit(script.exit_status(error))
    stop(End.FINISHED) if trials else give_up("the program did not import torch")


if __name__ == "__main__":
    record(Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3] == "module", sys.argv[4:])
