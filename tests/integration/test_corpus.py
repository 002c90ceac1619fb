import functools

import pytest

from benchmarks.processes import in_new_process
from benchmarks.scoring import CORPUS, score_graphtrace, score_run, score_watch

every_case = pytest.mark.parametrize("case", CORPUS, ids=lambda case: case.stem)


@functools.cache
def score(case):
    return in_new_process(score_graphtrace, case)


def wrong(score):
    return [label for label, right in score.items() if right is False]


@pytest.mark.xdist_group("corpus")
class TestFindLeaks:
    @every_case
    def test_nothing_is_wrong(self, case):
        assert wrong(score(case)) == []

    def test_nine_in_ten_kept_lines_are_found(self):
        answers = [score(case)["kept"] for case in CORPUS if "kept" in score(case)]
        assert answers.count(True) >= 0.9 * len(answers) > 30


@pytest.mark.slow
@every_case
def test_nothing_is_wrong_through_watch(case):
    assert wrong(in_new_process(score_watch, case)) == []


# `run` shares its supervisor with watch(), and differs in how it starts and ends. These cases
# depend on that. The benchmark suite runs them all.
THROUGH_RUN = ("copy_decoder", "lru_cache", "thread", "from_numpy", "atexit", "autocast")


@pytest.mark.slow
@pytest.mark.parametrize(
    "case",
    [each for each in CORPUS if any(map(each.stem.count, THROUGH_RUN))],
    ids=lambda c: c.stem,
)
def test_nothing_is_wrong_through_run(case):
    assert wrong(in_new_process(score_run, case)) == []
