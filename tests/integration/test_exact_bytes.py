""" "Frees N bytes" against what the allocator really frees."""

import gc
import random
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

import graphtrace
from tests.support.helpers import collect, live_bytes
from tests.support.tangles import Tangle

seeds, sizes = st.integers(0, 2**32), st.integers(5, 60)


@pytest.fixture(autouse=True)
def tracing():
    with graphtrace.trace():
        gc.collect()
        gc.freeze()  # so that each collection looks only at the tangle
        yield
        gc.unfreeze()


def tangle_in(app, seed, size):
    for name in [name for name in vars(app) if name.startswith("v")]:
        delattr(app, name)
    vars(app).update({f"v{at}": each for at, each in enumerate(Tangle(seed).build(size))})
    collect()
    return [name for name in vars(app) if name.startswith("v")]


@given(seeds, sizes)
def test_freed_by_is_what_the_allocator_frees(app, seed, size):
    names = tangle_in(app, seed, size)
    snapshot, chooser = graphtrace.snapshot(), random.Random(seed)
    chooser.shuffle(names)
    before, dropped = live_bytes(), []
    for name in names:
        delattr(app, name)
        try:
            claimed = snapshot.freed_by(*dropped, f"app.{name}")
        except graphtrace.UnknownPathError:  # it led to no tensor
            continue
        dropped.append(f"app.{name}")
        collect()
        assert before - live_bytes() == claimed


@given(seeds, sizes)
def test_findings_are_exact_and_partition_memory(app, seed, size):
    tangle_in(app, seed, size)
    snapshot = graphtrace.snapshot()
    total = sum(allocation.bytes for allocation in snapshot.allocations)
    assert (
        sum(h.bytes for h in snapshot.holders)
        <= total
        <= sum(h.bytes + h.shared_bytes for h in snapshot.holders)
    )
    ours = [holder for holder in snapshot.holders if holder.paths[0].startswith("app.")]
    for holder in ours:
        assert holder.bytes == snapshot.freed_by(*holder.paths), holder.paths
        assert holder.exact and holder.chain and holder.advice

    for holder in ours:
        if all(re.fullmatch(r"app\.v\d+", path) for path in holder.paths):
            before = live_bytes()
            for path in holder.paths:
                delattr(app, path.removeprefix("app."))
            collect()
            assert before - live_bytes() == holder.bytes
            break


@given(seeds, sizes)
def test_a_saved_snapshot_gives_the_same_answers(app, tmp_path, seed, size):
    tangle_in(app, seed, size)
    snapshot = graphtrace.snapshot()
    snapshot.save(tmp_path / "file")
    loaded = graphtrace.load(tmp_path / "file")
    assert loaded.report().to_dict() == snapshot.report().to_dict()
    assert (loaded.graphs, loaded.saved) == (snapshot.graphs, snapshot.saved)
