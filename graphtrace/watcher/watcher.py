"""watch(): where the monitor's findings go."""

import atexit
import json
import logging
import multiprocessing
import os
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from types import TracebackType
from typing import Any, ClassVar

from graphtrace.errors import BuildError
from graphtrace.explain import breakdown
from graphtrace.explain.diagnosis import Diagnosis
from graphtrace.model.finding import Finding
from graphtrace.reports import text
from graphtrace.reports.report import Report
from graphtrace.runtime.columns import read_sites
from graphtrace.runtime.native.loader import extension
from graphtrace.snapshots import file as snapshot_file
from graphtrace.source.sources import Sources
from graphtrace.supervisor import directory
from graphtrace.watcher import machine, out_of_memory
from graphtrace.watcher.monitor import Monitor

logger = logging.getLogger("graphtrace")

STATUS_SECONDS = 1.0
STATUS_SHARE = 0.001
LINES_IN_STATUS, POINTS_IN_STATUS = 40, 128
MOST_EVENTS = 1000


def watch(
    directory: str | os.PathLike[str],
    on_leak: Callable[[Finding], object] | None = None,
    prometheus: bool | Any = False,
) -> "Watcher":
    """Starts watching now, until stop(), the end of the `with` block, or the end of the process.

    Each leak goes once to the "graphtrace" logger, to `on_leak`, and to the directory.
    `prometheus` is True for prometheus-client's default registry, or another registry.
    """
    if on_leak is not None and not callable(on_leak):
        raise TypeError(f"on_leak must be a function of one finding, not {type(on_leak).__name__}")
    return Watcher(Path(directory), on_leak, prometheus)


class Watcher:
    """All the watchers of a process share one monitor."""

    _monitor: ClassVar[Monitor | None] = None

    def __init__(
        self,
        folder: Path,
        on_leak: Callable[[Finding], object] | None = None,
        prometheus: bool | Any = False,
        for_command: bool = False,
    ) -> None:
        self.directory = folder.absolute()
        self.leaks: list[Finding] = []
        self.report: Report | None = None  # from the latest capture
        self._callback, self._logs = on_leak, not for_command
        self._complaints = set[str]()
        self._status_due, self._writing = 0.0, threading.RLock()
        self._pid, self._is_on = os.getpid(), False
        self._unregister: Callable[[], object] = lambda: None
        # A spawned worker is importing its parent's script, and with it the call to watch().
        if getattr(multiprocessing.current_process(), "_inheriting", False):
            return
        if prometheus is not False:
            from graphtrace.integrations.prometheus import register

            self._unregister = register(self, None if prometheus is True else prometheus)
        try:
            self._start(for_command)
        except BuildError as error:
            print(f"graphtrace: not watching: {error}", file=sys.stderr)

    def _start(self, for_command: bool) -> None:
        self.monitor = Watcher._monitor = Watcher._monitor or Monitor(follow_loops=for_command)
        self._is_on, self._started = True, time.time()
        self._identity = machine.identity()
        self._stem = directory.new_stem(self._identity["rank"])
        self._answered = self._dump_request()
        self._write(lambda: directory.remove_old_runs(self.directory, self._identity["rank"]))
        self._write_status()
        self.monitor.outputs.append(self)
        atexit.register(self._at_exit)

    def __enter__(self) -> "Watcher":
        return self

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self.stop(error)

    def stop(self, error: BaseException | None = None) -> None:
        """Takes a last capture and writes the report. `error` is what is ending the job, if any."""
        self._unregister()
        if not self._is_on or os.getpid() != self._pid:
            return
        self._is_on = False
        atexit.unregister(self._at_exit)
        try:
            report = self.monitor.close(error, self)
            self.leaks = list(report.leaks) if report else self.leaks
            if report and report.out_of_memory:
                self._event("out_of_memory", report.out_of_memory)
                if self._logs:
                    logger.error("%s", report)
        finally:
            self.monitor.outputs.remove(self)
            self._write_status()
            if not self.monitor.outputs:
                self.monitor.stop()
                Watcher._monitor = None

    def _at_exit(self) -> None:
        error = getattr(sys, "last_value", None)  # of an uncaught error
        self.stop(error if out_of_memory.find_error(error) else None)

    def live_bytes(self) -> dict[str, dict[str, int]]:
        """Traced bytes by device, then by the phase that allocated them."""
        return (
            breakdown.by_device_and_phase(read_sites(extension().live_sites(), False))
            if self._is_on
            else {}
        )

    def metrics(self) -> dict[str, float]:
        """Flat figures for a trainer's logger. Cheap enough to call at every step."""
        live = extension().counters()[1] if self._is_on else 0
        return {
            "graphtrace/live_bytes": float(live),
            "graphtrace/leaks": float(len(self.leaks)),
            "graphtrace/leak_bytes_per_step": float(
                sum(each.bytes_per_step or 0 for each in self.leaks)
            ),
        }

    # What the monitor calls.

    def on_tick(self) -> None:
        if time.monotonic() >= self._status_due:
            self._write_status()

    def wants_dump(self) -> bool:
        return self._dump_request() not in (self._answered, "")

    def on_dump(self, now: Diagnosis) -> None:
        self._answered = self._dump_request()
        self._write(lambda: snapshot_file.write(now.heap, self._file(directory.DUMP)))
        self._write_status()

    def on_report(self, report: Report, now: Diagnosis) -> None:
        data = report.to_dict()
        self.report = Report.from_dict(data)  # without the capture behind it
        self._write(
            lambda: directory.write_json(self._file(directory.REPORT), data | {"timeline": []})
        )
        self._write(lambda: snapshot_file.write(now.heap, self._file(directory.SNAPSHOT)))

    def on_leak(self, leak: Finding) -> None:
        self.leaks.append(leak)
        if len(self.leaks) <= MOST_EVENTS:
            self._event("leak", leak.to_dict())
        try:
            if self._logs:
                logger.warning("%s", text.render_finding(leak, "Leak: "))
            if self._callback:
                self._callback(leak)
        except Exception as error:
            self._complain("callback", f"the on_leak callback raised {error!r}")

    def _dump_request(self) -> str:
        try:
            with open(self.directory / directory.DUMP_REQUEST, errors="replace") as file:
                return file.read(64)
        except OSError:
            return ""

    def _write_status(self) -> None:
        with self._writing:
            started, native = time.thread_time(), extension()
            sites = read_sites(native.live_sites(), name_modules=False)
            phases, timeline = breakdown.by_device_and_phase(sites), native.timeline()
            if (identity := machine.identity())["world_size"] >= self._identity["world_size"]:
                self._identity = identity  # the process group comes late, and goes early
            status = self._identity | {
                "format": directory.STATUS_FORMAT,
                "version": directory.STATUS_VERSION,
                "pid_namespace": directory.pid_namespace(),
                "started": self._started,
                "time": time.time(),
                "finished": not self._is_on,
                "step": native.counters()[0],
                "captures": self.monitor.captures,
                "seconds_capturing": self.monitor.seconds_capturing,
                "dump": self._answered,
                "live_bytes": {device: sum(sizes.values()) for device, sizes in phases.items()},
                "live_bytes_by_phase": phases,
                "by_line": breakdown.by_line(
                    sites, sites.rows.live_bytes, Sources(True), LINES_IN_STATUS
                ),
                "timeline": timeline[:: -max(1, len(timeline) // POINTS_IN_STATUS)][::-1],
            }
            self._write(lambda: directory.write_json(self._file(directory.STATUS), status))
            pause = min((time.thread_time() - started) / STATUS_SHARE, 30)
            self._status_due = time.monotonic() + max(STATUS_SECONDS, pause)

    def _event(self, kind: str, facts: dict[str, Any]) -> None:
        line = {"event": kind, "time": time.time(), "rank": self._identity["rank"], **facts}

        def append() -> None:
            with open(
                self._file(directory.EVENTS), "a", opener=lambda p, f: os.open(p, f, 0o600)
            ) as file:
                file.write(json.dumps(line) + "\n")

        self._write(append)

    def _file(self, suffix: str) -> Path:
        return self.directory / f"{self._stem}{suffix}"

    def _write(self, write: Callable[[], object]) -> None:
        try:
            self.directory.mkdir(0o700, parents=True, exist_ok=True)
            write()
        except OSError as error:
            self._complain(
                "files", f"cannot write to {self.directory} ({error.strerror}); still watching"
            )

    def _complain(self, topic: str, message: str) -> None:
        if topic not in self._complaints:
            self._complaints.add(topic)
            print(f"graphtrace: {message}", file=sys.stderr)


def _leave_to_parent() -> None:
    if Watcher._monitor:
        Watcher._monitor.stop()
        Watcher._monitor = None


os.register_at_fork(after_in_child=_leave_to_parent)
