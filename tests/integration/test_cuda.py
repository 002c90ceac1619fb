"""On a GPU where there is one, and otherwise on torch's real allocator over the test double."""

import ctypes
import functools
import os
import threading

import pytest
import torch
from torch import nn

import graphtrace
from graphtrace.runtime.native.loader import extension
from tests import cuda_double
from tests.support.helpers import MIB, ROOT, first_paths, next_line, python, run_and_report, write
from tests.support.oracle import assert_ops_match_record_function

pytestmark = [
    pytest.mark.cuda,
    pytest.mark.skipif(not torch.version.cuda, reason="torch has no CUDA"),
]
kept = []


def on_cuda(stderr="", **variables):
    def decorate(test):
        @functools.wraps(test)
        def wrapper():
            call = f"import os, {__name__} as m; m.{test.__name__}.__wrapped__(); os._exit(0)"
            result = python("-c", call, cwd=ROOT, env=cuda_double.environment() | variables)
            assert result.returncode == 0, result.stderr
            ours = [line for line in result.stderr.splitlines() if line.startswith("graphtrace:")]
            assert [stderr in line for line in ours] == [True] * bool(stderr)

        return wrapper

    return decorate


def requested(device=0, statistic="current"):
    return torch.cuda.memory_stats(device)[f"requested_bytes.all.{statistic}"]


def accounted(snapshot, device="cuda:0"):
    return sum(each.bytes for each in snapshot.allocations if each.device == device)


def training_step():
    net = nn.Sequential(nn.Linear(33, 257), nn.GELU(), nn.Linear(257, 1)).cuda()
    optimizer = torch.optim.Adam(net.parameters())

    def step():
        optimizer.zero_grad()
        loss = net(torch.randn(129, 33, device="cuda")).square().mean()
        loss.backward()
        optimizer.step()
        return loss

    return step


@on_cuda()
def test_starting_creates_no_context():
    with graphtrace.trace():
        graphtrace.snapshot()
        assert not torch.cuda.is_initialized()
        line = next_line()
        late = torch.empty(5, device="cuda")
        assert graphtrace.tag(late).line == line


@on_cuda()
def test_traced_bytes_equal_the_allocators_count():
    older = [torch.empty(1001, device="cuda") for _ in range(3)]
    with graphtrace.trace():
        step = training_step()
        for _ in range(3):
            kept.append(step())
            older.pop()
            snapshot = graphtrace.snapshot()
            on_cpu = sum(
                each.bytes for each in snapshot.allocations if each.tag and each.device == "cpu"
            )
            assert extension().live_bytes() - on_cpu == accounted(snapshot) == requested()


@on_cuda()
def test_every_block_is_accounted_for_without_tracing():
    kept.append(training_step()())
    assert accounted(graphtrace.snapshot()) == requested()


@on_cuda()
def test_backward_thread_allocations_name_their_forward_line():
    with graphtrace.trace():
        x = torch.ones(64, device="cuda", requires_grad=True)
        line = next_line()
        y = x.sin()
        y.sum().backward()
        tag = graphtrace.tag(x.grad)
    assert (tag.phase, tag.file, tag.line, tag.stack) == ("backward", __file__, line, ())


@on_cuda()
def test_op_names_match_record_function():
    assert_ops_match_record_function(training_step())


@on_cuda()
def test_a_leak_is_named_and_its_bytes_are_freed():
    net = nn.Sequential(nn.Linear(16, 512), nn.ReLU(), nn.Linear(512, 1)).cuda()
    (leak,) = graphtrace.find_leaks(
        lambda: kept.append(net(torch.randn(128, 16, device="cuda")).mean())
    ).leaks
    before = requested()
    kept.clear()
    assert leak.paths == [f"{__name__}.kept[*]"]
    assert leak.bytes_by_device == {"cuda:0": before - requested()}


@on_cuda()
def test_cublas_workspaces_are_named():
    with graphtrace.trace():
        x = torch.ones(64, 64, device="cuda")
        x @ x
        holders = graphtrace.snapshot().holders
    unexplained = requested() - x.nbytes  # none where torch no longer caches workspaces
    assert sum(h.bytes for h in holders if h.paths == ["cuBLAS workspaces"]) == unexplained


@on_cuda()
def test_blocks_that_await_a_stream_are_named():
    with graphtrace.trace():
        side, x = torch.cuda.Stream(), torch.empty(MIB, device="cuda")
        if "LD_PRELOAD" in os.environ:
            ctypes.CDLL(os.environ["LD_PRELOAD"]).double_hold_events(1)
        x.record_stream(side)
        del x
        snapshot = graphtrace.snapshot()
    assert "CUDA stream" in snapshot.holders[0].paths[0]
    assert snapshot.holders[0].bytes == requested() == 4 * MIB


@on_cuda()
def test_threads_on_every_device():
    def work(device):
        for size in range(1, 300):
            kept.append(torch.empty(size, device=device))
            torch.empty(size * 3, device=device)

    devices = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    with graphtrace.trace():
        threads = [threading.Thread(target=work, args=(device,)) for device in devices * 2]
        [thread.start() for thread in threads]
        [thread.join() for thread in threads]
        (holder,) = [each for each in graphtrace.snapshot().holders if "kept" in each.paths[0]]
    assert holder.bytes_by_device == {device: requested(device) for device in devices}


def check_holders_without_hooks():
    with graphtrace.trace():
        kept.extend(torch.empty(MIB, device="cuda") for _ in range(3))
        report = graphtrace.snapshot().report()
    assert report.holders[0].paths == [f"{__name__}.kept[*]"]
    assert report.holders[0].bytes_by_device == {"cuda:0": 12 * MIB}
    assert len(report.notes) == 1


@on_cuda("cudaMallocAsync", PYTORCH_CUDA_ALLOC_CONF="backend:cudaMallocAsync")
def test_an_allocator_without_hooks():
    check_holders_without_hooks()


@on_cuda("caching is off", PYTORCH_NO_CUDA_MEMORY_CACHING="1")
def test_with_caching_off():
    check_holders_without_hooks()


@on_cuda("an internal error")
def test_a_fault_of_ours_does_not_reach_the_first_cuda_call():
    extension().attach_to_cuda = None
    check_holders_without_hooks()


@on_cuda()
def test_profile_adds_up_to_the_allocators_peak():
    train = training_step()

    def step():
        torch.cuda.reset_peak_memory_stats()
        train()

    profile = graphtrace.profile(step)
    assert profile.device == "cuda:0"
    assert sum(profile.categories.values()) == profile.peak_bytes == requested(statistic="peak")


@pytest.mark.slow
def test_run_on_a_hugging_face_model(tmp_path):
    result, report = run_and_report(
        tmp_path,
        """
        import sys, torch, transformers
        config = transformers.GPT2Config(n_layer=2, n_embd=64, n_head=2, vocab_size=999)
        config._attn_implementation = "eager"
        model = transformers.GPT2LMHeadModel(config).cuda().eval()
        losses = []
        for _ in range(12):
            ids = torch.zeros(2, 32, dtype=torch.long).cuda()
            losses.append(model(ids).logits.float().logsumexp(-1).mean())
        import atexit

        @atexit.register
        def measure():
            live = lambda: torch.cuda.memory_stats()["requested_bytes.all.current"]
            before = live()
            losses.clear()
            print(before - live())
        """,
        env=cuda_double.environment(),
    )
    assert first_paths(report["leaks"]) == ["train.losses[*]"], result.stderr
    assert report["leaks"][0]["bytes_by_device"]["cuda:0"] == int(result.stdout)


LIMITED = """
import torch
MIB = 1 << 20
total = torch.cuda.get_device_properties(0).total_memory
torch.cuda.set_per_process_memory_fraction(256 * MIB / total)
def block(mib):
    return torch.empty(mib * MIB, dtype=torch.uint8, device="cuda")
"""


@pytest.mark.parametrize(
    ("verdict", "program"),
    [
        ("leak", "def main():\n  kept = []\n  while True: kept.append(block(10))\nmain()"),
        ("step", "a = block(100)\nb = block(200)\nprint(a, b)"),
        ("leftover", "a = block(100)\nprint(a.shape)\nb = block(200)"),
        (
            "fragmentation",
            "block(240)\npieces = [block(20) for _ in range(12)]\ndel pieces[::2]\nblock(60)",
        ),
    ],
    ids=lambda text: text if text.isalpha() else "",
)
def test_out_of_memory_verdicts(tmp_path, verdict, program):
    result, report = run_and_report(tmp_path, LIMITED + program, env=cuda_double.environment())
    assert result.returncode == 1
    assert "torch.OutOfMemoryError: CUDA out of memory" in result.stderr
    assert (report["out_of_memory"]["verdict"], report["out_of_memory"]["device"]) == (
        verdict,
        "cuda:0",
    )
    if verdict == "leak":
        assert first_paths(report["leaks"]) == ["train.main().kept[*]"]


def test_caught_errors_are_silent_and_reporting_allocates_nothing(tmp_path):
    program = f"""
import graphtrace
count = lambda: torch.cuda.memory_stats()["allocation.all.allocated"]
x = block(1)
with graphtrace.watch({str(tmp_path)!r}) as watcher:
    for _ in range(300):
        try:
            block(999)
        except torch.OutOfMemoryError:
            pass
    before = count()
assert count() == before and watcher.report.out_of_memory is None
assert watcher.report.processes[0].captures <= 12
"""
    result = python("-c", LIMITED + program, env=cuda_double.environment())
    assert (result.returncode, result.stderr) == (0, "")


OTHER_ALLOCATORS = {
    "expandable segments": "os.environ['PYTORCH_CUDA_ALLOC_CONF'] = 'expandable_segments:True'\n"
    "import torch",
    "pluggable": "import torch\nmemory = torch.cuda.memory\nmemory.change_current_allocator("
    "memory.CUDAPluggableAllocator(os.environ['LD_PRELOAD'], 'double_malloc', 'double_free'))",
}


@pytest.mark.parametrize("allocator", OTHER_ALLOCATORS)
def test_a_leak_under_another_allocator(tmp_path, allocator):
    source = f"""import os\n{OTHER_ALLOCATORS[allocator]}
def main():
    optimizer, kept = torch.optim.SGD([torch.nn.Parameter(torch.empty(4, device="cuda"))]), []
    for _ in range(100):
        kept.append(torch.empty(1 << 18, device="cuda"))
        optimizer.step()
main()"""
    result, report = run_and_report(tmp_path, source, env=cuda_double.card(1000))
    assert first_paths(report["leaks"]) == ["train.main().kept[*]"], result.stderr
    assert report["leaks"][0]["bytes_by_device"] == {"cuda:0": 100 * MIB}


@pytest.mark.slow
def test_the_time_left_counts_the_peak_and_the_memory_fraction(tmp_path):
    source = f"""{LIMITED}
import graphtrace, time
optimizer, kept, said = torch.optim.SGD([torch.nn.Parameter(block(1).float())]), [], []
at_the_end = lambda leak: leak.bytes + leak.seconds_left * leak.bytes_per_second
graphtrace.watch("out", lambda leak: said.append(at_the_end(leak)))
try:
    while True:
        block(100)
        kept.append(torch.empty(MIB // 2, dtype=torch.uint8, device="cuda"))
        optimizer.step()
        time.sleep(0.02 if said or len(kept) < 150 else 0.5)  # the supervisor must have its say
except torch.OutOfMemoryError:
    print(said[0] / (len(kept) * MIB // 2))
"""
    result = python(write(tmp_path, source), cwd=tmp_path, env=cuda_double.environment())
    assert float(result.stdout) == pytest.approx(1, abs=0.15), result.stderr


def test_a_caught_error_never_stands_in_for_the_fatal_one(tmp_path):
    source = f"""{LIMITED}
optimizer = torch.optim.SGD([torch.nn.Parameter(block(1).float())])
for size in [900, 990, 900, 900, 900, 900]:
    try:
        block(size)
    except torch.OutOfMemoryError:
        pass
for rows in [8, 8, 8, 40]:
    batch = torch.ones(rows, MIB, device="cuda")
    batch.sin().sum()
    optimizer.step()
"""
    result, report = run_and_report(tmp_path, source, env=cuda_double.environment())
    fatal, caught = report["out_of_memory"], report["caught"]
    assert (caught["count"], caught["largest"]["requested"]) == (6, 990 * MIB)
    assert (fatal["verdict"], fatal["requested"], fatal["step"]) == ("step", 160 * MIB, 3)
    text = " ".join(result.stderr.split())
    assert (
        "earlier steps fitted" in text and "has shape (40, 1048576), and had (8, 1048576)" in text
    )


@on_cuda()
def test_the_peak_is_the_allocators():
    with graphtrace.trace():
        step = training_step()
        step(), step()
        peak = graphtrace.snapshot().report().peak
    assert (peak.bytes, peak.stage) == (requested(statistic="peak"), "training")
    assert peak.bytes <= peak.reserved <= torch.cuda.max_memory_reserved()
