"""watch(): starts a supervisor beside the job, and passes on what it finds."""

import contextlib
import json
import logging
import multiprocessing
import os
import threading
from collections.abc import Callable, Iterable
from pathlib import Path
from types import TracebackType
from typing import Any

from graphtrace.errors import BuildError
from graphtrace.model.messages import Contact, Letter, News, Orders, Topic
from graphtrace.model.records import from_json
from graphtrace.model.settings import ignore_rules
from graphtrace.reports import text
from graphtrace.reports.finding import Finding
from graphtrace.reports.report import Report
from graphtrace.runtime import attach, capture, contacts, errors, output, tracing
from graphtrace.runtime.native.loader import extension


class _LastResort(logging.Handler):
    """Where logging would use its own, which a broken standard error turns into exit code 120."""

    def emit(self, record: logging.LogRecord) -> None:
        if len(logger.handlers) == 1 and not (logger.propagate and logging.root.handlers):
            output.write(f"{record.getMessage()}\n")


logger = logging.getLogger("graphtrace")
logger.addHandler(_LastResort())
_watchers: dict[str, "Watcher"] = {}  # by their supervisors' addresses


def watch(
    directory: str | os.PathLike[str],
    on_leak: Callable[[Finding], object] | None = None,
    prometheus: bool | Any = False,
    ignore: Iterable[str] = (),
) -> "Watcher":
    """Starts watching now, until stop(), the end of the `with` block, or the end of the process.

    Each leak goes once to the "graphtrace" logger, to `on_leak`, and to the directory.
    `prometheus` is True for prometheus-client's default registry, or another registry.
    """
    if on_leak is not None and not callable(on_leak):
        raise TypeError(f"on_leak must be a function of one finding, not {type(on_leak).__name__}")
    return Watcher(Path(directory), on_leak, prometheus, ignore_rules(ignore))


class Watcher:
    _has_watched_in = 0  # a pid

    def __init__(
        self,
        folder: Path,
        on_leak: Callable[[Finding], object] | None,
        prometheus: bool | Any,
        ignore: list[str],
    ) -> None:
        self.directory = folder.absolute()
        self.leaks: list[Finding] = []
        self.leaks_announced = 0  # withdrawn ones too
        self._callback, self._has_complained = on_leak, False
        self._report: Report | str | None = None
        self._contact: Contact | None = None
        self._pid, self._lock = os.getpid(), threading.RLock()
        self._unregister: Callable[[], object] = lambda: None
        # A spawned worker is importing its parent's script. The parent's supervisor watches it.
        if getattr(multiprocessing.current_process(), "_inheriting", False):
            return
        if prometheus is not False:
            from graphtrace.reports.prometheus import register

            self._unregister = register(self, None if prometheus is True else prometheus)
        try:
            self._start(ignore)
        except (BuildError, OSError) as error:
            if errors.is_from_signal_handler(error):
                raise
            output.say(f"not watching: {error}")

    def _start(self, ignore: list[str]) -> None:
        native, inherited = extension(), contacts.inherited()
        with contextlib.suppress(OSError):  # the supervisor tries again, and says why it fails
            self.directory.mkdir(0o700, parents=True, exist_ok=True)
        contact, listener = contacts.listen(self.directory, is_watch=True)
        parent = multiprocessing.parent_process()
        family = f"{parent.pid}" if parent else ""
        is_first, Watcher._has_watched_in = Watcher._has_watched_in != self._pid, self._pid
        starter = contacts.start_supervisor(
            Orders(contact, listener, self._pid, None, ignore, family, is_first)
        )
        with contextlib.suppress(ChildProcessError):  # the job may ignore SIGCHLD
            os.waitpid(starter, 0)
        self._contact, _watchers[contact.address] = contact, self
        native.listen_for_news(_on_news)
        attach.attach(contact)
        attach.before_exit.append(self.stop)
        # Two supervisors would write this process into one directory twice.
        for other in inherited:
            mine = _watchers.get(other.address)
            if (
                other.directory == contact.directory
                and other.is_watch
                and not (mine and mine._is_on)
            ):
                native.hand_over(other.address)
                inherited = [each for each in inherited if each != other]
        contacts.pass_on([*inherited, contact], os.environ)

    @property
    def _is_on(self) -> bool:
        return self._contact is not None and os.getpid() == self._pid

    @property
    def report(self) -> Report | None:
        """From the latest capture."""
        with self._lock:
            if isinstance(self._report, str):
                self._report = Report.from_dict(json.loads(self._report))
            return self._report

    def __enter__(self) -> "Watcher":
        return self

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self.stop(error)

    def stop(self, error: BaseException | None = None) -> None:
        """Takes a last capture and writes the report. `error` is what is ending the job, if any."""
        self._unregister()
        with self._lock:
            if not (contact := self._contact) or not self._is_on:
                return
            self._contact = None
        del _watchers[contact.address]
        attach.before_exit.remove(self.stop)
        contacts.pass_on([each for each in contacts.inherited() if each != contact], os.environ)
        attach.end(contact.address, error)
        tracing.leave(deep=False)
        news = contacts.send(contact, Letter(Topic.FINISH), contacts.LONGEST_FINISH_SECONDS)
        if news is None:
            output.say("the supervisor has gone, so the report is not complete")
            return
        self._hear(news)
        if report := self.report:
            self.leaks = list(report.leaks)
            if report.out_of_memory:
                logger.error("%s", report)

    def live_bytes(self) -> dict[str, dict[str, int]]:
        """Traced bytes by device, then by the phase that allocated them."""
        return capture.live_bytes_by_phase() if self._is_on else {}

    def metrics(self) -> dict[str, float]:
        """Flat figures for a trainer's logger. Cheap enough to call at every step."""
        return {
            "graphtrace/live_bytes": float(extension().live_bytes() if self._is_on else 0),
            "graphtrace/leaks": float(len(self.leaks)),
            "graphtrace/leak_bytes_per_step": float(
                sum(each.bytes_per_step or 0 for each in self.leaks)
            ),
        }

    def _hear(self, news: News) -> None:
        leaks = [Finding.from_dict(json.loads(each)) for each in news.leaks]
        with self._lock:
            self._report = news.report or self._report
            self.leaks = [e for e in self.leaks if e.fingerprint not in news.withdrawn] + leaks
            self.leaks_announced += len(leaks)
        for complaint in news.complaints:
            output.say(complaint)
        for warning in news.warnings:
            logger.warning("%s", warning)
        for leak in leaks:
            self._announce(leak)

    def _announce(self, leak: Finding) -> None:
        try:
            logger.warning("%s", text.render_finding(leak, "Leak: "))
            if self._callback:
                self._callback(leak)
        except Exception as error:
            if errors.is_from_signal_handler(error):
                raise
            if not self._has_complained:
                self._has_complained = True
                output.say(f"the on_leak callback raised {error!r}")


def _on_news(address: str, content: bytes) -> None:
    """On the extension's own thread."""
    try:
        if watcher := _watchers.get(address):
            watcher._hear(from_json(News, json.loads(content)))
    finally:
        # logging has made threading a record of this thread, which would stay for ever.
        with threading._active_limbo_lock:  # type: ignore[attr-defined]
            threading._active.pop(threading.get_ident(), None)  # type: ignore[attr-defined]
