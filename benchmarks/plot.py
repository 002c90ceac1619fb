"""The overhead plot that the docs show."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

SERIES = {
    "control": ("untraced (control)", "#9aa3b2"),
    "watcher": ("graphtrace, watching", "#1f9d63"),
    "deep": ("graphtrace, deep", "#8fd3b1"),
    "history, Python": ("memory history, Python stacks", "#4c78dd"),
    "history": ("memory history, defaults", "#9ab5f0"),
    "torch.profiler": ("torch.profiler", "#e8883a"),
    "memray": ("memray", "#9a6bd6"),
}


def draw(results: dict[str, Any], path: Path) -> None:
    workloads = results["overhead"]["workloads"]
    tools = [tool for tool in SERIES if tool in next(iter(workloads.values()))["ratios"]]
    figure = Figure((9, 1.2 + 0.11 * len(tools) * len(workloads)), layout="constrained")
    axes, height = figure.subplots(), 0.84 / len(tools)
    for at, tool in enumerate(tools):
        found = [each["ratios"][tool] for each in workloads.values()]
        axes.barh(
            [row + (at + 0.5) * height - 0.42 for row in range(len(found))],
            [100 * (each["ratio"] - 1) for each in found],
            height,
            xerr=[
                [100 * abs(each[end] - each["ratio"]) for each in found] for end in ("low", "high")
            ],
            error_kw={"elinewidth": 0.6},
            label=SERIES[tool][0],
            color=SERIES[tool][1],
        )
    axes.set_yticks(range(len(workloads)), list(workloads))
    axes.invert_yaxis()
    axes.set_xlabel("time added to a step, %")
    axes.set_title(f"On {results['hardware']}\n{results['setting']}", fontsize=10)
    axes.spines[["top", "right"]].set_visible(False)
    highest = max(r["ratio"] for each in workloads.values() for r in each["ratios"].values())
    axes.set_xlim(-10, 115 * (highest - 1))
    figure.legend(frameon=False, loc="outside lower center", ncols=4)
    figure.savefig(path, dpi=110)
