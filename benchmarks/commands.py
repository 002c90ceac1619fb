"""Whole commands."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.scale import seconds
from benchmarks.sizes import SCRIPT

EXAMPLE = Path(__file__).parents[1] / "examples" / "train.py"
RANKS = 1024


def _python(*arguments: object, repeats: int = 5, **variables: str) -> float:
    command, environment = [sys.executable, *map(str, arguments)], os.environ | variables
    return seconds(
        lambda: subprocess.run(command, env=environment, capture_output=True, check=True), repeats
    )


def command_seconds() -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        out, ours = Path(folder, "out"), ("-m", "graphtrace")
        found = {
            "import graphtrace": _python("-c", "import graphtrace"),
            "graphtrace --help": _python(*ours, "--help"),
            "first build": _python(*ours, "build", repeats=1, GRAPHTRACE_CACHE=folder),
            "python examples/train.py": _python(EXAMPLE, repeats=1),
            "graphtrace run examples/train.py": _python(
                *ours, "run", "-o", out, EXAMPLE, repeats=1
            ),
        }
        found["graphtrace profile examples/train.py"] = _python(
            *ours, "profile", EXAMPLE, repeats=1
        )
        for form in ("text", "html"):
            found[f"graphtrace report --format {form}"] = _python(
                *ours, "report", out, "--format", form
            )
        found["graphtrace doctor"] = _python(*ours, "doctor", repeats=1)
        for memory in ("64MiB", "24GiB"):
            words = "fit", "--memory", memory, SCRIPT, "gpt", "{n}"
            found[f"graphtrace fit --memory {memory}"] = _python(*ours, *words, repeats=1)
        _copy_to_every_rank(out)
        return found | {f"report on {RANKS:,} ranks": _python(*ours, "report", out, repeats=1)}


def _copy_to_every_rank(folder: Path) -> None:
    (status,), (report,) = folder.glob("*.status.json"), folder.glob("*.report.json")
    facts = json.loads(status.read_text()) | {"world_size": RANKS}
    status.unlink()
    for rank in range(RANKS):
        Path(folder, f"rank{rank}-.status.json").write_text(json.dumps(facts | {"rank": rank}))
        shutil.copy(report, folder / f"rank{rank}-.report.json")


def browser_seconds(page: str) -> float | None:
    """Until the charts are drawn. None without Chromium."""
    if not (chromium := shutil.which("chromium")):
        return None
    from playwright.sync_api import sync_playwright

    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        (path := Path(folder, "report.html")).write_text(page)
        tab = playwright.chromium.launch(executable_path=chromium).new_page()
        return seconds(lambda: [tab.goto(path.as_uri()), tab.wait_for_selector("[data-ready]")], 1)
