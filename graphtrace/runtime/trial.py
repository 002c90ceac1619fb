"""Records one short run for `fit`."""

import gc
import os
import re
import sys
import time
import zlib
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from graphtrace.model.peak import peak_order
from graphtrace.peak.blocks import NEVER
from graphtrace.runtime.capture import capture
from graphtrace.runtime.native.loader import extension
from graphtrace.scaling.trace import Conditions, End, Run, Trace
from graphtrace.snapshots import decode
from graphtrace.snapshots.schema import Array, Event
from graphtrace.snapshots.sites import Sites
from graphtrace.snapshots.wire import Message
from graphtrace.supervisor import machine

MOST_EVENTS, LONGEST_SECONDS = 4_000_000, 600
SHARE_OF_HOST = 0.8  # malloc takes more than it is asked for
ALLOCATOR_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")


class Mark(NamedTuple):
    events: int
    time: float


QUIET = Mark(32_768, 2.0)  # with no new line and no new peak for this long, it only repeats itself


class Life:
    """One device's blocks so far, as columns."""

    def __init__(self) -> None:
        self.size, self.born, self.died, self.site = (list[int]() for _ in range(4))
        self.steps: list[int] = []
        self.rows: dict[int, int] = {}  # by address
        self.position = self.live = self.peak = 0

    def allocate(self, address: int, size: int, site: int) -> None:
        self.free(address)
        self.rows[address], self.position = len(self.size), self.position + 1
        self.size.append(size)
        self.born.append(self.position)
        self.died.append(NEVER)
        self.site.append(site)
        self.live += size
        self.peak = max(self.peak, self.live)

    def free(self, address: int) -> None:
        if (row := self.rows.pop(address, None)) is not None:
            self.died[row] = self.position = self.position + 1
            self.live -= self.size[row]

    def step(self) -> None:
        self.position += 1
        self.steps.append(self.position)


class Trial:
    def __init__(self, has_blocks: bool, stop: Callable[[End], None] | None = None) -> None:
        """`stop` is called if a program with no steps need not go on. Tracing must be on."""
        self._lives, self._stop = dict[str, Life](), stop
        self._pid, self._started, self._events = os.getpid(), time.monotonic(), 0
        self._sites, self._steps, self._last_news = set[int](), 0, Mark(0, self._started)
        if has_blocks:
            heap = capture(with_host=False)
            for row in np.lexsort((heap.buffers.address, heap.buffers.clock)).tolist():
                life = self._life(heap.strings[heap.buffers.device[row]])
                life.allocate(heap.buffers.address.item(row), heap.buffers.size.item(row), -1)
        extension().start_log(False)
        evaluator = sys.modules["torch"]._C._dynamo.eval_frame.set_eval_frame
        extension().follow_lines(self._on_full_log, evaluator, False)

    def _life(self, device: str) -> Life:
        if device not in self._lives:
            self._lives[device] = Life()
        return self._lives[device]

    def _drain(self) -> set[int]:
        """Returns the sites that have allocated."""
        if not (content := extension().drain_log()):
            return set()
        events = Message.of(content).table("events")
        columns = (events[name].tolist() for name in ("kind", "address", "size", "device", "site"))
        for kind, address, size, device, site in zip(*columns, strict=True):
            if kind == Event.ALLOCATED:
                self._life(decode.device_name(device)).allocate(address, size, site)
            elif kind == Event.FREED:
                self._life(decode.device_name(device)).free(address)
            elif kind == Event.STEP:
                self._steps += 1
                for life in self._lives.values():
                    life.step()
        self._events += len(events["kind"])
        return set(events["site"][events["kind"] == Event.ALLOCATED].tolist())

    def _on_full_log(self, _: object) -> None:
        if os.getpid() != self._pid:
            extension().stop_log()
            return
        peak, sites = self._peak(), self._drain()
        now = time.monotonic()
        if not sites <= self._sites or peak != self._peak():
            self._last_news = Mark(self._events, now)
        self._sites |= sites
        if not self._stop or self._steps:
            return
        quiet = Mark(self._events - self._last_news.events, now - self._last_news.time)
        is_long = quiet.events >= QUIET.events or quiet.time >= QUIET.time
        if self._events > MOST_EVENTS or now - self._started > LONGEST_SECONDS:
            self._stop(End.TOO_LONG)
        elif is_long and quiet.events >= min(self._last_news.events, QUIET.events):
            self._last_news = Mark(self._events, now)
            if self._runs_a_model(sites) and not _has_optimizer():
                self._stop(End.REPEATING)

    def _peak(self) -> int:
        return self._lives[self._device()].peak if self._lives else 0

    def _device(self) -> str:
        return max(self._lives, key=lambda d: peak_order(d, self._lives[d].peak), default="cpu")

    def _runs_a_model(self, sites: set[int]) -> bool:
        return any(map(_named_sites().module_class, sites))

    def finish(self, end: End) -> Run:
        try:
            self._drain()
            keys = _keys(_named_sites())
        finally:
            extension().stop_log()
        device = self._device()
        life = self._life(device)
        columns = (life.size, life.born, life.died, life.site, life.steps)
        size, born, died, site, steps = (np.array(each, np.int64) for each in columns)
        return Run(Trace(size, born, died, keys[site], steps), _conditions(end, device, life.live))


def _named_sites() -> Sites:
    return decode.read_sites(Message.of(extension().log_names()))


def _keys(sites: Sites) -> Array:
    """By site, and then one for blocks that have none."""
    texts = (
        repr((sites.op(site), sites.rows.phase[site], sites.stack(site), sites.forward_stack(site)))
        for site in range(len(sites.rows.op))
    )
    return np.array([*(zlib.crc32(each.encode(errors="replace")) for each in texts), 0], np.int64)


def _has_optimizer() -> bool:
    """Then its first step is still to come, after a long accumulation or another phase."""
    kind = sys.modules["torch"].optim.Optimizer
    return any(issubclass(type(each), kind) for each in gc.get_objects())


def _conditions(end: End, device: str, live: int) -> Conditions:
    if device == "cpu":
        return Conditions(
            end, device, int(SHARE_OF_HOST * ((machine.free_bytes(os.getpid()) or 0) + live))
        )
    cuda = sys.modules["torch"].cuda
    (free, total), reserved = cuda.mem_get_info(device), cuda.memory_reserved(device)
    room = min(free + reserved, int(total * cuda.get_per_process_memory_fraction(device)))
    text = next(filter(None, map(os.environ.get, ALLOCATOR_VARIABLES)), "")
    settings = dict(re.findall(r"(\w+)\s*:\s*([^,\s]+)", text))
    is_expandable = settings.pop("expandable_segments", "") == "True"
    has_others = any(
        not name.startswith(("pinned", "per_process_memory_fraction")) for name in settings
    )
    return Conditions(end, device, room, total - free - reserved, is_expandable, has_others)
