"""Scores graphtrace on the programs of tests/corpus, whose README explains the labels."""

import gc
import importlib
import logging
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

CORPUS = sorted((Path(__file__).parents[1] / "tests" / "corpus").glob("*.py"))
Score = dict[str, bool | None]  # None: no answer was given


@contextmanager
def imported(source: str) -> Iterator[ModuleType]:
    """As `program`, so that a file's own name cannot match a holder. Use once in a process."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "program.py").write_text(source)
        sys.path.insert(0, folder)
        yield importlib.import_module("program")


def labelled_lines(source: str, label: str) -> set[int]:
    marked = re.compile(rf"# (\w+, )?{label}(, \w+)?$")
    return {number for number, line in enumerate(source.splitlines(), 1) if marked.search(line)}


def names_holder(text: str, names: list[str]) -> bool:
    return all(re.search(rf"\b{name}\b", text) for name in names)


def score_graphtrace(case: Path) -> Score:
    import graphtrace
    from graphtrace.runtime.native.loader import extension

    source = case.read_text()
    with imported(source) as program, graphtrace.trace():
        step, expect = program.setup(), program.EXPECT
        report = graphtrace.find_leaks(step).to_dict()
        leaks, (score, named) = report["leaks"], _score_report(report, expect, source)
        if not named:
            return score
        rate, true_rate = sum(leak["bytes_per_step"] for leak in leaks), expect["bytes_per_step"]
        score["rate"] = abs(rate - true_rate) <= 0.1 * true_rate + 64

        # Some release() functions copy or keep a little, and NumPy's memory passes no hook.
        before = extension().live_bytes()
        program.release()
        gc.collect()
        freed, claimed = (
            before - extension().live_bytes(),
            sum(f["bytes"] for f in leaks or named),
        )
        if "from_numpy" not in source:
            score["bytes"] = abs(freed - claimed) <= 0.05 * claimed + 64
        return score


CALLS = 200
DRIVER = f"""
import program
def main():
    step = program.setup()
    for _ in range({CALLS}):
        step()
main()
"""


def score_watch(case: Path) -> Score:
    """Use once in a process."""
    import graphtrace

    logging.getLogger("graphtrace").disabled = True
    with imported(source := case.read_text()) as program, tempfile.TemporaryDirectory() as folder:
        with graphtrace.watch(folder) as watcher:
            step = program.setup()
            for _ in range(CALLS):
                step()
        assert watcher.report
        return _score_report(watcher.report.to_dict(), program.EXPECT, source)[0]


def score_run(case: Path) -> Score:
    from graphtrace.supervisor.merge import report_on

    with imported(source := case.read_text()) as program:
        folder = Path(program.__file__ or "").parent
        (folder / "job.py").write_text(DRIVER)
        command = [sys.executable, "-m", "graphtrace", "run", "-o", "out", "job.py"]
        environment = os.environ | {"OMP_NUM_THREADS": "1"}
        subprocess.run(command, cwd=folder, env=environment, capture_output=True)
        return _score_report(report_on(folder / "out").to_dict(), program.EXPECT, source)[0]


def _score_report(
    report: dict[str, Any], expect: dict[str, Any], source: str
) -> tuple[Score, list[dict[str, Any]]]:
    """And the findings that name the holder."""
    leaks = report["leaks"]
    score: Score = {"verdict": bool(leaks) == (expect["verdict"] == "leak")}
    if expect["verdict"] == "clean":
        return score, []
    named = [
        finding
        for finding in (leaks[:1] if expect["verdict"] == "leak" else report["holders"][:3])
        if names_holder(" ".join(finding["paths"] + finding["chain"]), expect["holder"])
    ]
    score["holder"] = bool(named)
    return score | (_score_finding(named[0], expect, source) if named else {}), named


def _score_finding(finding: dict[str, Any], expect: dict[str, Any], source: str) -> Score:
    def is_at(place: dict[str, Any], label: str) -> bool:
        return Path(place["file"]).name == "program.py" and place["line"] in labelled_lines(
            source, label
        )

    score: Score = {"kind": finding["kind"] in expect["kind"].split(" or ")}
    if labelled_lines(source, "origin"):
        score["origin"] = any(is_at(origin, "origin") for origin in finding["origins"][:1])
    if finding["kept_at"] or labelled_lines(source, "kept"):
        score["kept"] = finding["kept_at"] and is_at(finding["kept_at"], "kept")
    return score
