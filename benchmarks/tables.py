"""The results as Markdown tables."""

from collections.abc import Callable
from typing import Any

from graphtrace.model import units


def table(header: list[str], rows: list[list[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _ratio(found: dict[str, float]) -> str:
    digits = 3 if found["ratio"] < 1.1 else 2
    return f"{found['ratio']:.{digits}f} ±{(found['high'] - found['low']) / 2:.{digits}f}"


def _figures(title: str, figures: dict[str, float | None]) -> str:
    def number(value: float | None) -> str:
        return "not run" if value is None else f"{value:,.0f}" if value >= 100 else f"{value:.4g}"

    return table([title, ""], [[name, number(value)] for name, value in figures.items()])


def overhead(results: dict[str, Any]) -> str:
    tools = list(next(iter(results["workloads"].values()))["ratios"])
    rows = [
        [name, f"{each['milliseconds']:.1f}", *(_ratio(each["ratios"][tool]) for tool in tools)]
        for name, each in results["workloads"].items()
    ]
    stopped = {name: _ratio(each) for name, each in results["after stop"].items()}
    after = f"Tiny ops after stop(): {stopped['stopped']} (control: {stopped['control']})"
    return f"{table(['Workload', 'ms', *tools], rows)}\n\n{after}"


def scale(results: dict[str, Any]) -> str:
    snapshots = [
        [
            heap,
            *(f"{each['seconds']:.2f} s ({each['budget']:.2f})" for each in (small, large)),
            units.size(large["bytes"]),
            *(f"{large[key] / max(small[key], 1e-9):.1f}×" for key in ("seconds", "bytes")),
        ]
        for heap, (small, large) in results["snapshot"].items()
    ]
    sizes = ["100,000 (target)", "1,000,000 (target)", "Memory", "Time grows", "Memory grows"]
    calls = results["operations"]
    return "\n\n".join(
        [
            table(["snapshot().holders", *sizes], snapshots),
            table(
                ["Seconds, at a million", *next(iter(calls.values()))],
                [[heap, *(f"{s:.2f}" for s in each.values())] for heap, each in calls.items()],
            ),
            _figures("A million tensors", results["a million tensors"]),
        ]
    )


def figures(results: dict[str, Any]) -> str:
    return "\n\n".join(_figures(*each) for each in results.items())


def verdicts(results: dict[str, list[str]]) -> str:
    groups: dict[str, list[bool]] = {}
    for name, mistakes in results.items():
        groups.setdefault(name.partition(".")[0], []).append(not mistakes)
    rows = [[group, f"{sum(right)} of {len(right)}"] for group, right in groups.items()]
    wrong = [f"{name}: {'; '.join(mistakes)}" for name, mistakes in results.items() if mistakes]
    return "\n".join([table(["Whole programs", "Right"], rows), *wrong])


def accuracy(results: dict[str, dict[str, dict[str, bool | None]]]) -> str:
    ours = results["find_leaks"]

    def right(scores: dict[str, dict[str, bool | None]], label: str) -> str:
        answers = [scores[case].get(label) for case in ours if label in ours[case]]
        is_scored = any(label in score for score in scores.values())
        return f"{answers.count(True)} of {len(answers)}" if is_scored else "no answer"

    labels = ("verdict", "holder", "kind", "origin", "kept", "bytes", "rate")
    rows = [[label, *(right(scores, label) for scores in results.values())] for label in labels]
    healthy = [case for case in ours if case.startswith("clean_")]
    alarms = [sum(not scores[case]["verdict"] for case in healthy) for scores in results.values()]
    rows.append(["false alarms", *(f"{count} of {len(healthy)}" for count in alarms)])
    return table(["Right", *results], rows)


def host(results: dict[str, dict[str, dict[str, float]]]) -> str:
    rows = [
        [name, *(f"{each['share']:.0%} in {each['seconds']:.0f} s" for each in tools.values())]
        for name, tools in results.items()
    ]
    return table(["Growth explained", *next(iter(results.values()))], rows)


def fit(results: dict[str, list[dict[str, Any]]]) -> str:
    def worst(errors: list[float | None]) -> str:
        known = [each for each in errors if each is not None]
        return f"{max(known, key=abs):+.1%}" if known else "fails"

    def grouped(name: str, key: str) -> dict[str, list[dict[str, Any]]]:
        return {e[key]: [o for o in results[name] if o[key] == e[key]] for e in results[name]}

    fits = [
        [
            name,
            *(
                f"{e['largest']:,} of {e['true_largest']:,}" + ", runs out" * (not e["ran"])
                for e in own
            ),
            *(worst([each[key] for each in own]) for key in ("peak_error", "tracker_error")),
        ]
        for name, own in grouped("fits", "model").items()
    ]
    cards = [f"{card:,} MiB" for card in grouped("fits", "card")]
    remedies = [
        [kind, str(len(own)), worst([each["error"] for each in own])]
        for kind, own in grouped("remedies", "kind").items()
    ]
    return "\n\n".join(
        [
            table(["Model", *cards, "Peak's error", "MemTracker's"], fits),
            table(["Remedy", "Applied to", "Worst error"], remedies),
        ]
    )


RENDERERS: dict[str, Callable[[Any], str]] = {
    each.__name__: each for each in (overhead, scale, verdicts, accuracy, host, fit)
} | {"commands": figures, "jobs": figures}
