"""Host memory: its holders are named, and each fix gives the memory back."""

import collections
import ctypes
import io
import mmap
import sys

import numpy as np
import pytest
import torch
from PIL import Image

import graphtrace
from benchmarks.jobs import PROGRAMS
from benchmarks.processes import resident_bytes
from graphtrace.advice.host import TRIM
from graphtrace.model.messages import Ending
from graphtrace.runtime import errors
from tests.support.helpers import KIB, MIB, first_paths, isolated, run_and_report

ITEMS = {
    "arrays": lambda: np.ones(MIB, np.uint8),
    "bytes": lambda: b"x" * MIB + bytes(1),
    "images": lambda: Image.new("RGB", (512, 512), "red"),
    "streams": lambda: io.BytesIO(bytearray(MIB)),
    "text": lambda: "x" * MIB + str(id(object())),
    "dicts": lambda: [{"loss": float(each)} for each in range(4800)],
}


@isolated
def test_a_pile_of_each_kind_is_a_leak_of_its_size_until_it_is_bounded():
    for name, make in ITEMS.items():
        kept = []

        def step():
            kept.append(make())  # noqa: B023

        (leak,) = graphtrace.find_leaks(step, 2, 8).leaks
        assert leak.paths[0].endswith(".kept[*]") and leak.kept_at.code.startswith("kept.append")
        assert leak.bytes_per_step == pytest.approx(MIB, rel=0.1), name
        assert "deque(maxlen" in leak.advice
    kept = collections.deque(maxlen=2)
    report = graphtrace.find_leaks(step, 2, 8)
    assert report.leaks == [] and report.host.growth < 8 * MIB


@isolated
def test_figures_leak_until_they_are_closed():
    import matplotlib.pyplot as plt

    def step(close=False):
        figure = plt.figure(figsize=(16, 12))
        figure.canvas.draw()
        if close:
            plt.close(figure)

    (leak,) = graphtrace.find_leaks(step, 2, 8).leaks
    assert leak.kind == "figures" and "plt.close(fig)" in leak.advice
    assert leak.bytes_per_step == pytest.approx(1600 * 1200 * 4, rel=0.1)
    plt.close("all")
    assert graphtrace.find_leaks(lambda: step(close=True), 2, 8).leaks == []


def share(report, cause):
    return next(each for each in report.host.causes if each.cause == cause)


@isolated
def test_buffers_count_by_their_resident_pages_and_open_from_a_file(tmp_path):
    replay, shared = np.zeros(400 * MIB, np.uint8), mmap.mmap(-1, 100 * MIB)
    before = graphtrace.snapshot()
    replay[: 64 * MIB], shared[: 16 * MIB] = 1, bytes(16 * MIB)
    graphtrace.snapshot().save(tmp_path / "after")
    report = graphtrace.load(tmp_path / "after").diff(before)
    filling = {each.paths[0].rpartition(".")[2]: each for each in report.growing}
    assert {each.reason_code for each in filling.values()} == {"fills_buffer"}
    assert filling["replay"].bytes == pytest.approx(64 * MIB, abs=4 * MIB)
    assert share(report, "shared").growth == pytest.approx(16 * MIB, abs=MIB)
    assert sum(each.bytes for each in report.host.causes) == report.host.bytes
    assert report.host.bytes == pytest.approx(resident_bytes(), rel=0.1)


@isolated
def test_items_that_another_list_has_too_are_not_said_to_be_freed():
    kept, others = [], []

    def step():
        kept.append(np.ones(MIB, np.uint8))
        others.append(kept[-1])

    (leak,) = graphtrace.find_leaks(step).leaks
    assert leak.bytes < 64 * KIB < 23 * MIB < leak.shared_bytes
    names = {each.rpartition(".")[2] for each in leak.paths + leak.shared_with}
    assert names == {"kept[*]", "others[*]"}


@isolated
def test_millions_of_objects_are_folded_and_none_of_their_code_runs(tmp_path):
    class Rows(list):
        def __sizeof__(self):
            sys.exit(1)

        __len__ = __iter__ = __sizeof__

    before = resident_bytes()
    rows = Rows((float(at), [str(at)]) for at in range(1_000_000))
    taken = resident_bytes() - before
    snapshot = graphtrace.snapshot()
    snapshot.save(tmp_path / "snapshot")
    assert (tmp_path / "snapshot").stat().st_size < 200 * KIB and rows is not None
    holder = snapshot.diagnosis.host.largest("objects")[0]
    assert str(holder.path).endswith(".rows")
    assert holder.amount.bytes == pytest.approx(taken, rel=0.1)


@isolated
def test_the_call_that_we_give_returns_what_malloc_keeps():
    kept = [(torch.ones(25_000), bytes(600)) for _ in range(2000)]
    kept = [name for _, name in kept]
    before = resident_bytes()
    eval(TRIM, {"ctypes": ctypes})
    assert before - resident_bytes() > 170 * MIB


def test_running_out_of_shared_memory_is_told_from_other_errors():
    error = RuntimeError("unable to allocate shared memory(shm) for file </torch_1_2_0>")
    assert errors.ending_of(error)[0] == Ending.NO_SHARED_MEMORY


def growth_of(report, cause):
    return sum(each["growth"] for each in report["host"]["causes"] if each["cause"] == cause)


def test_a_dataset_in_arrays_is_not_copied_by_its_workers(tmp_path):
    source = (PROGRAMS / "loader_workers.py").read_text().replace("sys.argv[1]", "'cow'")
    source = source.replace(
        '[{"path": f"/data/{i:09d}.jpg", "label": i} for i in range(600_000)]',
        "numpy.fromiter(((b'/data/%09d.jpg' % i, i) for i in range(600_000)), 'S20,i8')",
    ).replace('m["path"], m["label"]', "m[0], m[1]")
    _, report = run_and_report(tmp_path, f"import numpy\n{source}")
    assert report["growing"] == [] and growth_of(report, "copy_on_write") < 50 * MIB


@pytest.mark.slow
def test_a_file_that_is_mapped_for_each_batch_does_not_stay_resident(tmp_path):
    source = (PROGRAMS / "memmap_tokens.py").read_text().replace('"--fixed" in sys.argv', "True")
    _, report = run_and_report(tmp_path, source)
    assert report["growing"] == [] and report["host"]["growth"] < 50 * MIB


SHAPES = """
import torch
model = torch.nn.Sequential(*(torch.nn.Conv1d(32, 32, 3) for _ in range(3)))
optimizer = torch.optim.SGD(model.parameters(), 0.001)
for length in range(200, 3000, 7):
    model(torch.randn(4, 32, length)).mean().backward()
    optimizer.step()
"""


@pytest.mark.slow
def test_onednns_cache_is_named_and_its_settings_bound_it(tmp_path):
    result, report = run_and_report(tmp_path, SHAPES)
    assert report["leaks"] == [] and report["host"]["caches"] == ["onednn"]
    settings = dict.fromkeys(("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"), "16")
    assert all(name in result.stderr for name in settings)
    _, bounded = run_and_report(tmp_path, SHAPES, env=settings)
    assert 3 * growth_of(bounded, "native") < growth_of(report, "native")


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fork", "forkserver", "spawn"])
def test_a_workers_own_pile_is_a_leak_and_what_it_inherited_is_none(tmp_path, method):
    _, report = run_and_report(
        tmp_path,
        f"""
        import numpy as np, torch
        class Audio(torch.utils.data.Dataset):
            def __init__(self):
                self.seen, self.noise = [], []
                for _ in range(100):
                    self.noise.append(np.ones(100_000))
            def __len__(self):
                return 1200
            def __getitem__(self, index):
                self.seen.append(np.ones(20_000))
                return torch.ones(8)
        if __name__ == "__main__":
            model = torch.nn.Linear(8, 1)
            optimizer = torch.optim.SGD(model.parameters())
            loader = torch.utils.data.DataLoader(
                Audio(), 8, num_workers=1, multiprocessing_context={method!r}
            )
            for batch in loader:
                model(batch).sum().backward()
                optimizer.step()
        """,
    )
    (path,) = first_paths(report["leaks"])
    assert path.endswith(".seen[*]") and report["peak"]["file"] != "<string>"
    if method != "spawn":  # which counts from its first capture
        copied = 100 * 800_000 * (method == "forkserver")
        assert growth_of(report, "arrays") == pytest.approx(1200 * 160_000 + copied, rel=0.1)
