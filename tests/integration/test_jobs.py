"""Whole programs get the right verdict from `run`, and the right patch from `profile`."""

import pytest
import torch

from benchmarks import jobs, peaks

needs_cuda = pytest.mark.skipif(not torch.version.cuda, reason="torch has no CUDA")


def marks(job):
    is_slow = job.name.startswith("verdict.") and job.name not in (
        "verdict.log_probs",
        "verdict.rollout",
        "verdict.other_allocator",
    )
    return [needs_cuda] * bool(job.card) + [pytest.mark.slow] * is_slow


@pytest.mark.parametrize("job", [pytest.param(e, id=e.name, marks=marks(e)) for e in jobs.JOBS])
def test_the_report_is_right(job):
    assert jobs.mistakes(job) == []


@needs_cuda
@pytest.mark.parametrize("case", peaks.CASES, ids=lambda case: case.stem)
def test_the_patch_lowers_the_peak_as_predicted(case):
    assert peaks.mistakes(case) == []
