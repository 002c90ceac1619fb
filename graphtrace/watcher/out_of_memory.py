"""Explains an out-of-memory error: a leak, one step that is too big, or fragmentation."""

import traceback
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from graphtrace.explain import breakdown
from graphtrace.explain.diagnosis import Diagnosis, finding_of
from graphtrace.heap.tree import Entry
from graphtrace.model.finding import Finding
from graphtrace.runtime.capture import causes
from graphtrace.runtime.native.loader import extension
from graphtrace.snapshots.heap import Heap
from graphtrace.snapshots.schema import Author, Flag
from graphtrace.watcher.verdicts import is_recent_in_allocations

LEAK_SHARE = 0.25
MOST_LINES = 10


@dataclass
class Failure:
    """One allocation that failed. The program may yet catch the error and go on."""

    device: str
    requested: int
    unused: int = 0  # reserved by the CUDA allocator, but free
    heap: Heap | None = None

    def read_allocator(self) -> None:
        if self.device != "cpu":
            self.unused = torch.cuda.memory_reserved(self.device) - torch.cuda.memory_allocated(
                self.device
            )


def find_error(error: BaseException | None) -> BaseException | None:
    for each in causes(error):
        if isinstance(each, torch.OutOfMemoryError | MemoryError):
            return each
        message = each.args[0] if isinstance(each, RuntimeError) and each.args else ""
        if isinstance(message, str) and (
            "can't allocate memory" in message or "out of memory" in message
        ):
            return each
    return None


def failure_behind(error: BaseException, latest: Failure | None) -> Failure:
    """The hooks miss errors from NumPy, CUDA's libraries, and an allocator with no hooks."""
    on_cuda = torch.cuda.is_initialized() and "CUDA" in str(error.args[:1])
    if latest and (latest.device != "cpu") == on_cuda and not isinstance(error, MemoryError):
        return latest
    return Failure(f"cuda:{torch.cuda.current_device()}" if on_cuda else "cpu", 0)


def explain(
    now: Diagnosis, failure: Failure, error: BaseException, leaks: list[Finding]
) -> dict[str, Any]:
    """Adds to `leaks` what piled up too fast for three captures to see."""
    heap, device = now.heap, failure.device
    live = heap.bytes_by_device(heap.row[heap.buffers.vertex]).get(device, 0)
    would_fit = failure.unused >= failure.requested > 0
    # A leak's last request often fits in the scraps too, so those must be a large share.
    is_fragmented = would_fit and failure.unused >= LEAK_SHARE * (live + failure.unused)
    known = {leak.fingerprint for leak in leaks}
    piles = [] if is_fragmented else _piles(now, device, LEAK_SHARE * live)
    leaks += [each for each in piles if each.fingerprint not in known]
    leaked = sum(each.bytes_by_device.get(device, 0) + each.shared_bytes for each in leaks)
    is_leak = leaked >= max(LEAK_SHARE * live, failure.requested - failure.unused, 1)
    verdict = "leak" if is_leak and not is_fragmented else "fragmentation" if would_fit else "step"

    lines = breakdown.by_line(heap.sites, breakdown.site_sizes(heap), heap.sources)
    frames = [
        (frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__)
    ]
    own = [
        f
        for f in frames
        if extension().author_of(f[0].encode(errors="surrogatepass")) == Author.USER
    ]
    return {
        "device": device,
        "requested": failure.requested,
        "live": live,
        "unused": failure.unused,
        "verdict": verdict,
        "failed_at": next(
            ({"file": f, "line": n, "code": heap.sources.line(f, n)} for f, n in own[::-1]), None
        ),
        "lines": [line for line in lines if line["device"] == device][:MOST_LINES],
    }


def _piles(now: Diagnosis, device: str, smallest: float) -> list[Finding]:
    """Large holders of what one line made in three or more passes, up to the very end."""
    heap, found = now.heap, []
    for holding in now.holdings.all:
        rows = heap.buffer_rows(holding.vertices)
        rows = rows[heap.buffers.device[rows] == heap.string_id(device)]
        size, edge = int(heap.buffers.size[rows].sum()), int(holding.edges[0])
        if size < max(smallest, 1):
            continue
        is_garbage = now.paths.tree.entry_of(edge) == Entry.GARBAGE
        is_model = heap.vertices.flags[now.paths.tree.target[edge]] & (Flag.MODULE | Flag.PARAMETER)
        steps = np.unique(heap.buffers.step[rows])
        if heap.moment.step is None:
            passes = np.bincount(heap.buffers.site[rows] + 1)[1:].max(initial=0)
            passes *= ".forward()" not in holding.paths[0] and not is_model
        else:
            passes = np.count_nonzero(steps >= 0)
        if is_garbage or (
            passes >= 3 and is_recent_in_allocations(heap.buffers.clock[rows], heap.moment.clock)
        ):
            found.append(finding := finding_of(now.evidence, holding))
            if heap.moment.step is not None:
                finding.bytes_per_step = size / int(steps.max() - steps.min() + 1)
                finding.nodes_per_step = finding.nodes / int(steps.max() - steps.min() + 1)
    return found
