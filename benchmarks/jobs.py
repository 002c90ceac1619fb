"""Scores `graphtrace run` on the programs of tests/jobs, whose README explains the expectations."""

import json
import os
import re
import subprocess
import sys
import tempfile
import tomllib
from dataclasses import dataclass, field
from pathlib import Path

from graphtrace.model.host import Cause
from graphtrace.reports.report import Report
from graphtrace.supervisor import merge
from tests import cuda_double

PROGRAMS = Path(__file__).parents[1] / "tests" / "jobs" / "programs"
LONGEST_JOB_SECONDS = 400
EXPLAINED_SHARE = 0.9
SHORTAGE = "out of memory: "


@dataclass(frozen=True)
class Job:
    name: str
    run: str
    expect: str
    card: int | None = None
    fills_the_card: bool = False
    env: dict[str, str] = field(default_factory=dict)
    names: list[str] = field(default_factory=list)
    says: list[str] = field(default_factory=list)
    never_says: list[str] = field(default_factory=list)
    peak_mebibytes: int | None = None

    def command(self) -> list[str]:
        script, *arguments = self.run.split()
        return [str(PROGRAMS / script), *arguments]

    def environment(self) -> dict[str, str]:
        card = cuda_double.card if self.fills_the_card else cuda_double.limited
        device = card(self.card) if self.card else {"CUDA_VISIBLE_DEVICES": ""}
        return os.environ | device | self.env | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}


JOBS = [
    Job(f"{group}.{name}", **fields)
    for group, members in tomllib.loads((PROGRAMS / "jobs.toml").read_text()).items()
    for name, fields in members.items()
]


@dataclass
class Outcome:
    report: Report
    events: list[str]


def run(job: Job) -> Outcome:
    with tempfile.TemporaryDirectory() as folder:
        result = subprocess.run(
            [sys.executable, "-m", "graphtrace", "run", "-o", "out", *job.command()],
            cwd=folder,
            env=job.environment(),
            capture_output=True,
            text=True,
            timeout=LONGEST_JOB_SECONDS,
        )
        assert Path(folder, "out").exists(), result.stderr
        report = merge.report_on(Path(folder, "out"))
        events = [
            json.loads(line)["event"]
            for file in Path(folder).glob("out/*.jsonl")
            for line in file.read_text().splitlines()
        ]
    return Outcome(report, events)


def mistakes(job: Job, outcome: Outcome | None = None) -> list[str]:
    outcome = outcome or run(job)
    report, events = outcome.report, outcome.events
    text = " ".join(str(report).split())
    found = _wrong_verdict(job, report, events)
    peak = report.peak.bytes / 2**20 if report.peak else 0
    if job.peak_mebibytes and abs(peak / job.peak_mebibytes - 1) > 0.05:
        found.append(f"peak given as {peak:.0f} MiB")
    if job.name.startswith("host.") and (share := explained_share(report)) < EXPLAINED_SHARE:
        found.append(f"only {share:.0%} of the growth has a cause")
    blamed = " ".join(_blamed(job, report))
    found += [
        f"{name} is not blamed" for name in job.names if not re.search(rf"\b{name}\b", blamed)
    ]
    found += [f"does not say {words!r}" for words in job.says if not re.search(words, text)]
    return found + [f"says {words!r}" for words in job.never_says if re.search(words, text)]


def explained_share(report: Report) -> float:
    """Of the growth in host memory. Native memory counts as unexplained."""
    if not report.host:
        return 0
    unknown = (e.growth for e in report.host.causes if e.cause in (Cause.NATIVE, Cause.UNEXAMINED))
    return 1 - max(sum(unknown), 0) / max(report.host.growth, 1)


def _wrong_verdict(job: Job, report: Report, events: list[str]) -> list[str]:
    if job.expect.startswith(SHORTAGE):
        verdict = report.out_of_memory.verdict if report.out_of_memory else "none"
        return [f"verdict {verdict}"] * (verdict not in job.expect.removeprefix(SHORTAGE).split())
    if job.expect in ("healthy", "growing") and report.leaks:
        return [f"false alarm: {report.leaks[0].paths}"]
    if job.expect == "healthy" and "leak" in events:
        return ["false alarm while it ran"]
    return ["missed"] * (job.expect == "leak" and not report.leaks)


def _blamed(job: Job, report: Report) -> list[str]:
    if job.expect.startswith(SHORTAGE):
        return report.out_of_memory.paths if report.out_of_memory else []
    if job.expect == "leak":
        return [text for leak in report.leaks[:1] for text in leak.paths + leak.chain]
    return [path for each in report.leaks[:1] + report.growing[:2] for path in each.paths]
