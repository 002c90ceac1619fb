""" "Frees N bytes" against what the allocator really frees."""

import gc
import random
import re

import numpy as np
import pytest
import torch
import torch._dynamo  # checkpoints import it, and it must be among what is frozen
from hypothesis import given, settings
from hypothesis import strategies as st

import graphtrace
from tests.support.helpers import MIB, collect, live_bytes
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


@pytest.mark.slow
@settings(max_examples=settings().max_examples // 4)
@given(seeds, sizes)
def test_a_saved_snapshot_gives_the_same_answers(app, tmp_path, seed, size):
    tangle_in(app, seed, size)
    snapshot = graphtrace.snapshot()
    snapshot.save(tmp_path / "file")
    loaded = graphtrace.load(tmp_path / "file")
    assert loaded.report().to_dict() == snapshot.report().to_dict()
    assert (loaded.graphs, loaded.saved) == (snapshot.graphs, snapshot.saved)


BORROWERS = {
    "frombuffer": (lambda: bytearray(MIB), lambda b: torch.frombuffer(b, dtype=torch.uint8)),
    "asarray": (lambda: bytearray(MIB), lambda b: torch.asarray(b, dtype=torch.uint8)),
    "from_dlpack": (lambda: np.ones(MIB, "u1"), torch.from_dlpack),
    "through NumPy": (lambda: bytearray(MIB), lambda b: torch.from_numpy(np.frombuffer(b, "u1"))),
}


@pytest.mark.parametrize("way", BORROWERS)
def test_borrowed_memory_is_freed_only_with_its_lender(app, way):
    lend, borrow = BORROWERS[way]
    app.lender = lend()
    app.borrower = borrow(app.lender)
    snapshot = graphtrace.snapshot()
    assert snapshot.freed_by("app.borrower") == snapshot.freed_by("app.lender") == 0
    assert snapshot.freed_by("app.borrower", "app.lender") == MIB


@pytest.mark.filterwarnings("ignore:.*(quantize|mkldnn|MKLDNN)")
@pytest.mark.parametrize("layout", ["mkldnn", "per channel"])
def test_tensors_with_memory_outside_their_storage(app, layout):
    if layout == "mkldnn":
        app.kept = torch.ones(512, 512).to_mkldnn()
    else:
        scales, zeros = torch.ones(4096, dtype=torch.double), torch.zeros(4096, dtype=torch.long)
        app.kept = torch.quantize_per_channel(torch.ones(4096, 4), scales, zeros, 0, torch.qint8)
        del scales, zeros
    claimed, before = graphtrace.snapshot().freed_by("app.kept"), live_bytes()
    del app.kept
    assert claimed == before - live_bytes() > 0
