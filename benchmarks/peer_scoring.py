"""Scores the peers on the same programs, on the labels that each can answer.

Neither gives a verdict by itself, so each gets graphtrace's rule: growth through both halves of 16
steps, after 8 of warm-up.
"""

import gc
import tempfile
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import torch

from benchmarks.scoring import Score, imported, labelled_lines, names_holder

HALF = 8


def _run(step: Callable[[], object]) -> None:
    for _ in range(HALF):
        step()
    if gc.isenabled():
        gc.collect()


def score_objgraph(case: Path) -> Score:
    """Right if the chain to any of ten new tensors has the holder's names among its keys."""
    import objgraph

    def tensors() -> list[object]:
        return [each for each in gc.get_objects() if issubclass(type(each), torch.Tensor)]

    with imported(case.read_text()) as program:
        step, expect, seen = program.setup(), program.EXPECT, []
        for _ in range(3):
            _run(step)
            seen.append(set(map(id, tensors())))
        grows = len(seen[0]) < len(seen[1]) < len(seen[2])
        score: Score = {"verdict": grows == (expect["verdict"] == "leak")}
        if expect["verdict"] == "clean":
            return score
        suspects = [each for each in tensors() if id(each) not in seen[0]] or tensors()
        suspects = suspects[:: max(1, len(suspects) // 10)]
        chains = (
            objgraph.find_backref_chain(
                each, objgraph.is_proper_module, extra_ignore=[id(suspects)]
            )
            for each in suspects
        )
        labels = (" ".join(map(objgraph._edge_label, chain, chain[1:])) for chain in chains)
        return score | {"holder": any(names_holder(each, expect["holder"]) for each in labels)}


def score_memray(case: Path) -> Score:
    """It sees malloc, and so nodes and NumPy arrays too. Its origin is the line that kept most."""
    import memray

    source = case.read_text()
    with imported(source) as program, tempfile.TemporaryDirectory() as folder:
        step, expect, kept = program.setup(), program.EXPECT, []
        _run(step)
        for halves in (1, 2, 3):  # each run also keeps one step's worth, which the next cancels
            with memray.Tracker(path := Path(folder, str(halves))):
                for _ in range(halves):
                    _run(step)
            lines = Counter[int]()
            for record in memray.FileReader(path).get_leaked_allocation_records():
                own = [line for _, file, line in record.stack_trace() if file == program.__file__]
                lines[own[0] if own else 0] += record.size
            kept.append(lines)
    sizes = [lines.total() for lines in kept]
    grows = min(sizes[1] - sizes[0], sizes[2] - sizes[1]) >= HALF * 1024
    score: Score = {"verdict": grows == (expect["verdict"] == "leak")}
    if origins := labelled_lines(source, "origin"):
        score["origin"] = bool(kept[2]) and kept[2].most_common(1)[0][0] in origins
    return score
