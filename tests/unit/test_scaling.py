"""The search for the largest n, on traces that are made by hand."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from graphtrace.errors import FitError, TrialFailed
from graphtrace.model.units import parse_size
from graphtrace.peak.blocks import NEVER
from graphtrace.scaling.search import Search
from graphtrace.scaling.trace import Conditions, End, Run, Trace

KIB, MIB = 1 << 10, 1 << 20


def run_of(sizes_in_step, weights=MIB, room=400 * MIB):
    """Each step makes its blocks, and frees them newest first."""
    rows, steps, now = [(weights, 0, NEVER, 0)], [], 1
    for step in range(4):
        sizes = sizes_in_step(step)
        for at, size in enumerate(sizes):
            rows.append((size, now + at, now + 2 * len(sizes) - at, 1))
        steps.append(now := now + 2 * len(sizes) + 1)
        now += 1
    trace = Trace(*np.array(rows).T, np.array(steps))
    return Run(
        trace, Conditions(End.STEPS if trace.peak <= room else End.OUT_OF_MEMORY, "cpu", room)
    )


def search(sizes_at, memory, **options):
    return Search(lambda n: run_of(lambda step: sizes_at(n, step), **options), memory, ()).result()


terms = st.tuples(st.integers(0, 9 * KIB), st.integers(1, 90 * KIB), st.integers(0, 900))


@given(st.lists(terms, min_size=1, max_size=6), st.integers(8 * MIB, 9000 * MIB))
def test_polynomial_sizes_give_the_exact_answer(blocks, memory):
    def sizes(n, _=0):
        return [a + b * n + c * n * n for a, b, c in blocks]

    found = search(sizes, memory)
    assert found.peak_bytes == MIB + sum(sizes(found.largest)) <= memory
    assert MIB + sum(sizes(found.largest + 1)) > memory
    assert found.bytes_per_item_squared == sum(c for *_, c in blocks)


def test_n_may_be_a_number_of_unrolled_steps():
    found = search(lambda n, _: [MIB] * (n + 1), 3000 * MIB)
    assert (found.largest, found.fixed_bytes, found.bytes_per_item) == (2998, 2 * MIB, MIB)


def test_a_kernel_that_switches_is_found_by_the_check():
    found = search(lambda n, _: [n * MIB, *[2 * n * MIB] * (n > 16)], 151 * MIB)
    assert (found.largest, found.peak_bytes) == (50, 151 * MIB)


def test_a_dataset_that_is_smaller_than_the_batch_is_no_reason_to_go_higher():
    found = search(lambda n, _: [min(n, 40) * MIB], 151 * MIB)
    assert found.largest == 150 and "less than predicted" in found.notes[0]


def test_sizes_that_vary_a_little_get_a_margin_with_its_reason():
    found = search(lambda n, step: [n * MIB * (100 + step % 2) // 100], 9000 * MIB)
    assert 0.9 * 8900 < found.largest < 8900 and "differ from step to step" in found.notes[0]


@pytest.mark.parametrize(
    "sizes, options, words",
    [
        (lambda n, step: [n * MIB * (1 + step % 2)], {}, "pad each batch"),
        (lambda n, _: [MIB], {}, "n changes no tensor"),
        (lambda n, _: [n * MIB], {"weights": 200 * MIB}, "no n fits in 100 MiB: it needs 201 MiB"),
        (lambda n, _: [n * MIB], {"weights": 500 * MIB}, "no n fits in 100 MiB: it ran out"),
    ],
)
def test_no_answer_is_better_than_a_wrong_one(sizes, options, words):
    with pytest.raises(FitError, match=words):
        search(sizes, 100 * MIB, **options)


def test_a_size_that_needs_a_divisor_gets_one():
    def sizes(n, _):
        if n % 16:
            raise TrialFailed(n, "ValueError: not a multiple of the patch size")
        return [n * MIB // 4]

    assert search(sizes, 100 * MIB).largest == 384


def test_sizes_as_people_write_them():
    assert [parse_size(e) for e in ("24GiB", "24 gb", "1.5M", "512")] == [
        24 << 30,
        24 << 30,
        3 << 19,
        512,
    ]
    for text in ("", "-1GiB", "0", "lots"):
        with pytest.raises(ValueError, match="not a size"):
            parse_size(text)
