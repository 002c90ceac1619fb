"""Whole programs get the right verdict from `run`, and the right patch from `profile`."""

import pytest
import torch

from benchmarks import jobs, peaks

needs_cuda = pytest.mark.skipif(not torch.version.cuda, reason="torch has no CUDA")


QUICK = {
    "verdict.log_probs",
    "verdict.rollout",
    "verdict.other_allocator",
    "processes.worker_cache",
}
QUICK |= {"out_of_memory.optimizer", "out_of_memory.previous_outputs"}
QUICK |= {"host.numpy_arrays", "host.freed_but_resident"}
QUICK |= {"outputs_kept_through_backward"}


def marks(name, needs_card):
    return [needs_cuda, pytest.mark.cuda] * needs_card + [pytest.mark.slow] * (name not in QUICK)


@pytest.mark.parametrize(
    "job", [pytest.param(e, id=e.name, marks=marks(e.name, bool(e.card))) for e in jobs.JOBS]
)
def test_the_report_is_right(job):
    assert jobs.mistakes(job) == []


@pytest.mark.parametrize(
    "case", [pytest.param(e, id=e.stem, marks=marks(e.stem, True)) for e in peaks.CASES]
)
def test_the_patch_lowers_the_peak_as_predicted(case):
    assert peaks.mistakes(case) == []
