import functools

import pytest

from benchmarks.processes import in_new_process
from benchmarks.scoring import CORPUS, score_graphtrace


@functools.cache
def score(case):
    return in_new_process(score_graphtrace, case)


@pytest.mark.parametrize("case", CORPUS, ids=lambda case: case.stem)
def test_nothing_is_wrong(case):
    assert [label for label, right in score(case).items() if right is False] == []


def test_nine_in_ten_kept_lines_are_found():
    answers = [score(case)["kept"] for case in CORPUS if "kept" in score(case)]
    assert answers.count(True) >= 0.9 * len(answers) > 30
