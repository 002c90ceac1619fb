"""Whole programs get the right verdict from `graphtrace run`."""

import pytest
import torch

from benchmarks.jobs import JOBS, mistakes


@pytest.mark.parametrize("job", JOBS, ids=lambda job: job.name)
def test_the_report_is_right(job):
    if job.card and not torch.version.cuda:
        pytest.skip("torch has no CUDA")
    assert mistakes(job) == []
