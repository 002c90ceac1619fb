"""The supervisor's loop: hears the job's processes, has their captures judged, and reports."""

import contextlib
import json
import queue
import shlex
import signal
import sys
import time
from pathlib import Path

from graphtrace.host.tree import TreeMemory, Word
from graphtrace.model import processes
from graphtrace.model.messages import Ending, Facts, Letter, News, Occasion, Orders, Topic, Wish
from graphtrace.model.records import to_json
from graphtrace.model.verdict import Status
from graphtrace.reports import text, wording
from graphtrace.reports.report import Report
from graphtrace.reports.style import printable, wants_colour
from graphtrace.snapshots.heap import Heap
from graphtrace.supervisor import directory, machine, merge
from graphtrace.supervisor.descendants import Descendants, command_of
from graphtrace.supervisor.herald import Herald
from graphtrace.supervisor.inbox import Delivery, Inbox, encode
from graphtrace.supervisor.meter import Meter
from graphtrace.supervisor.process import LAST_OCCASIONS, Watched

TICK_SECONDS, SHARE_FOR_SCANS = 0.25, 0.01
SECONDS_FOR_STRAGGLERS = 3  # that have worked, and outlive the job
SECONDS_BETWEEN_STATUSES = 1.0
SECONDS_AROUND_KILL = 5
MOST_ENDED_HELPERS = 64


class Supervisor:
    def __init__(self, orders: Orders, inbox: Inbox, working_folder: Path | None) -> None:
        self._orders, self._inbox, self._working_folder = orders, inbox, working_folder
        self._herald, self._descendants = Herald(orders, inbox), Descendants(orders.job)
        self._meter, self._memory = Meter(orders.job), TreeMemory()
        self._lacked_shared_memory = False
        self._kills = machine.MemoryKills(orders.job)
        self._awaited = {pid: processes.stat(pid) for pid in (orders.job, orders.command) if pid}
        self._living: dict[int, Watched] = {}
        self._ended: list[Watched] = []
        self._unwritten: dict[Watched, Heap | None] = {}  # with a report or a heap to write
        self._written_at: dict[Watched, float] = {}
        self._gaps: list[str] = []
        self._saw_torch, self._scan_due = False, 0.0
        self._dump_request = directory.dump_request(self._herald.folder)
        self._finish: Delivery | None = None

    def run(self) -> None:
        while not self._finish and self._is_awaiting():
            self._work(TICK_SECONDS)
        deadline = time.monotonic() + SECONDS_FOR_STRAGGLERS
        self._work(0)
        while self._stragglers() and time.monotonic() < deadline:
            self._work(0.02)
        self._close()

    def _is_awaiting(self) -> bool:
        return any(processes.is_alive(pid, stat) for pid, stat in self._awaited.items())

    def _stragglers(self) -> list[Watched]:
        """watch() may stop while its children run on, which is no gap."""
        working = [e for e in self._living.values() if e.deserves_files and not e.status.finished]
        is_stopped = self._finish and self._orders.contact.is_watch
        return [] if is_stopped else working

    def _work(self, seconds: float) -> None:
        # Before the messages are read, so that a process's last words are not taken for lost.
        dead = [
            each for each in self._living.values() if not processes.is_alive(each.pid, each.stat)
        ]
        deadline = time.monotonic() + max(seconds, 0.05 * any(not e.status.finished for e in dead))
        with contextlib.suppress(queue.Empty):
            while True:
                left = deadline - time.monotonic()
                delivery = self._inbox.deliveries.get(timeout=max(left, 0))
                self._take(delivery)
                if delivery is self._finish:
                    deadline = 0
                elif left < -SECONDS_BETWEEN_STATUSES and not dead and not self._finish:
                    break
        was_killed = self._kills.happened_within(SECONDS_AROUND_KILL, time.monotonic())
        for process in dead:
            if self._living.get(process.pid) is process:
                process.status.killed_for_memory = was_killed and not process.status.finished
                self._retire(process)
        if not self._finish:
            self._tick()

    def _take(self, delivery: Delivery) -> None:
        self._descendants.account_for(delivery.pid)
        try:
            if isinstance(delivery.content, Letter):
                self._read_letter(delivery, delivery.content)
            else:
                self._hear(delivery, delivery.content)
        except Exception as error:
            why = f"an internal error in the supervisor, {error!r}"
            self._herald.say(why)
            if process := self._living.get(delivery.pid):
                process.gap = f"there was {why}"

    def _read_letter(self, delivery: Delivery, letter: Letter) -> None:
        if letter.topic == Topic.FINISH:
            self._finish = delivery
            return
        self._saw_torch = True
        if letter.topic == Topic.PROGRESS:
            self._herald.say(letter.text)
        elif letter.topic == Topic.CANNOT_WATCH:
            self._gaps.append(f"process {delivery.pid} ({command_of(delivery.pid)}): {letter.text}")
            self._herald.say(f"not watching: {letter.text}")

    def _hear(self, delivery: Delivery, facts: Facts) -> None:
        assert delivery.opening
        pid, self._saw_torch = delivery.pid, True
        process = self._living.get(pid)
        if process and facts.occasion == Occasion.STATUS and facts.time <= process.facts.time:
            return  # it was overtaken on its way
        if process and facts.clock < process.facts.clock and facts.time > process.facts.time + 0.5:
            self._retire(process)  # exec() has put another program in its place
            process = None
        if process and process.status.finished:
            return
        if not process:
            member = self._memory.member(pid, facts.time)
            process = self._living[pid] = Watched(pid, delivery.stat, facts, self._orders, member)
        process.hear(facts, delivery.opening)
        self._read_meter(until=facts.time)
        word = Word(facts.time, facts.step, facts.resident, facts.live_on_cpu)
        self._memory.hear(process.member, word, is_capture=facts.has_heap)
        self._lacked_shared_memory |= facts.ending == Ending.NO_SHARED_MEMORY
        if facts.occasion == Occasion.STATUS:
            self._inbox.wish(pid, process.pace.wishes(facts))
        elif facts.occasion == Occasion.HANDED_OVER:
            self._forget(self._living.pop(pid))
        else:
            self._judge(process, delivery, facts)

    def _judge(self, process: Watched, delivery: Delivery, facts: Facts) -> None:
        process.pace.captured(facts.time)
        self._inbox.withdraw(process.pid, Wish.CAPTURE)
        is_last = facts.occasion in LAST_OCCASIONS
        if delivery.heap:
            message = delivery.heap.result()
            if is_last or facts.occasion == Occasion.FRAME_EXIT or message:
                process.gap = (
                    "" if message else "its last capture failed, perhaps for lack of memory"
                )
            parent = process.stat and self._living.get(process.stat.parent)
            if message and parent and facts.is_forked and not process.has_captures:
                process.inherit(parent)
            heap = process.analyse(facts, message) if message else None
            self._unwritten[process] = heap or self._unwritten.get(process)
            if facts.occasion == Occasion.DUMP and heap:
                self._herald.write_heap(process, heap, directory.DUMP)
                process.status.dump, self._written_at[process] = self._dump_request, 0
            elif facts.occasion == Occasion.DUMP:
                self._inbox.wish(process.pid, Wish.DUMP)
        if is_last:
            process.history.end()
            process.status.finished = True
            self._unwritten.setdefault(process, None)
        # A line now would only repeat the report that is about to come.
        is_ending = (is_last and process.pid == self._orders.job) or not self._is_job_alive()
        self._herald.announce(process, is_last, is_ending)

    def _read_meter(self, until: float) -> None:
        for reading in self._meter.readings(until):
            self._memory.read(reading)
            for process in self._living.values():
                process.copied = self._memory.copied.get(process.pid, process.copied)

    def _note_host_memory(self) -> None:
        """It is the whole tree's, and goes into the status of one process."""
        everyone, host = self._everyone(), self._memory.section()
        keeper = min(everyone, key=lambda e: (e.pid not in self._living, e.pid), default=None)
        for process in everyone:
            process.status.host_memory = host if process is keeper else None
        if host:
            host.was_killed = any(each.status.killed_for_memory for each in everyone)
            host.shm_bytes, host.shm_ran_out = machine.shm_bytes(), self._lacked_shared_memory

    def _is_job_alive(self) -> bool:
        return processes.is_alive(self._orders.job, self._awaited[self._orders.job])

    def _retire(self, process: Watched) -> None:
        del self._living[process.pid]
        self._inbox.withdraw(process.pid, ~Wish(0))
        self._ended.append(process)
        process.history.end()
        self._unwritten.setdefault(process, None)
        self._written_at[process] = 0
        # Workers are started anew for each epoch. The latest of each name stands for them all.
        helpers = [each for each in self._ended if each.status.is_helper or not each.deserves_files]
        for old in helpers[:-1]:
            is_repeat = old.status.name == process.status.name and _findings(old) <= _findings(
                process
            )
            is_dull = not _findings(old) and not old.gap and not old.facts.failure
            if is_repeat or (
                is_dull and (not old.deserves_files or len(helpers) > MOST_ENDED_HELPERS)
            ):
                self._ended.remove(old)
                self._forget(old)
                break

    def _forget(self, process: Watched) -> None:
        self._unwritten.pop(process, None)
        self._written_at.pop(process, None)
        self._herald.remove(process)

    def _tick(self) -> None:
        now = time.monotonic()
        if now >= self._scan_due:
            self._descendants.scan()
            self._scan_due = now + (time.monotonic() - now) / SHARE_FOR_SCANS
        if (request := directory.dump_request(self._herald.folder)) not in (self._dump_request, ""):
            self._dump_request = request
            for process in self._living.values():
                if process.deserves_files:
                    self._inbox.wish(process.pid, Wish.DUMP)
        if self._inbox.deliveries.empty():  # or readings would get ahead of what was said
            self._read_meter(until=time.time() - SECONDS_BETWEEN_STATUSES)
        has_news = bool(self._unwritten)
        self._write_files(everything=False)
        if has_news and self._orders.contact.is_watch:
            report = json.dumps(self._report().to_dict())
            with self._inbox.news() as news:
                news.report = report

    def _everyone(self) -> list[Watched]:
        return [each for each in (*self._ended, *self._living.values()) if each.deserves_files]

    def _write_files(self, everything: bool) -> None:
        now, gaps = time.monotonic(), self._gaps + self._descendants.unwatched
        self._note_host_memory()
        for process in self._everyone():
            has_changed = everything or process in self._unwritten
            if heap := self._unwritten.get(process):
                self._herald.write_heap(process, heap, directory.SNAPSHOT)
            if has_changed:
                self._herald.write_report(process, process.report())
            written_at = self._written_at.get(process, 0)
            is_living = self._living.get(process.pid) is process
            if (
                has_changed
                or not written_at
                or (is_living and now - written_at >= SECONDS_BETWEEN_STATUSES)
            ):
                process.status.unwatched, self._written_at[process] = gaps, now
                self._herald.write_status(process)
        self._unwritten.clear()

    def _report(self) -> Report:
        parts = [merge.Part(each.status, each.report()) for each in self._everyone()]
        report = merge.merged(parts, [])
        gaps = [*report.unwatched, *self._gaps, *self._descendants.unwatched]
        report.unwatched = list(dict.fromkeys(gaps))
        return report

    def _close(self) -> None:
        letter = self._finish.content if self._finish else None
        exit_code = letter.exit_code if isinstance(letter, Letter) else None
        self._read_meter(until=time.time())
        for process in self._stragglers():
            process.gap = "it was still running when the job ended"
        for process in self._everyone():
            process.has_failed = bool(exit_code)
            if process.pid == self._orders.job and exit_code not in (None, -signal.SIGKILL):
                process.status.killed_for_memory = False
            # Nothing more will be heard of a child that outlives watch().
            process.status.finished |= process.pid in self._living and not process.gap
            self._herald.announce(process, is_over=True, is_quiet=True)
            if shortage := process.report().out_of_memory:
                self._herald.event(process, "out_of_memory", to_json(shortage))
        self._write_files(everything=True)
        report = self._report()
        if not self._orders.contact.is_watch:
            self._print(report)
        self._herald.console.close()
        if self._finish and self._finish.connection:
            news = self._inbox.take_news() if self._orders.contact.is_watch else News()
            news.report = json.dumps(report.to_dict()) if self._orders.contact.is_watch else None
            news.has_leaks, news.has_gaps = bool(report.leaks), bool(report.unwatched)
            news.saw_torch = self._saw_torch
            with contextlib.suppress(OSError):
                self._finish.connection.sendall(encode(news))

    def _print(self, report: Report) -> None:
        console, folder = self._herald.console, self._herald.folder
        if not report.processes:
            nothing = "graphtrace: nothing to report, since the program "
            nothing += "made no tensors" if self._saw_torch else "did not import torch"
            for line in wording.unwatched(report) or [nothing]:
                console.write(f"{printable(line)}\n")
            return
        console.write(f"\n{text.render(report, bool(sys.stderr) and wants_colour(sys.stderr))}\n\n")
        shown = printable(
            shlex.quote(folder.name if folder.parent == self._working_folder else str(folder))
        )
        console.write(f"To explore: graphtrace report {shown} --format html -o report.html\n")


def _findings(process: Watched) -> set[str]:
    return {e.finding.fingerprint for e in process.history.tracks if e.status != Status.HOLDER}
