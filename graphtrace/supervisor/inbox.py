"""Receives the job's messages. It answers a status at once, however busy the analysis is."""

import contextlib
import hmac
import json
import queue
import socket
import struct
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from typing import IO

from graphtrace.model import processes
from graphtrace.model.messages import (
    TOKEN_LENGTH,
    Contact,
    Facts,
    Letter,
    News,
    Occasion,
    Topic,
    Wish,
)
from graphtrace.model.records import from_json, to_json
from graphtrace.snapshots.facts import read_facts
from graphtrace.snapshots.wire import Message

SECONDS_FOR_OPENING, SECONDS_FOR_HEAP = 2, 900


@dataclass
class Delivery:
    pid: int
    stat: processes.Stat | None  # read at once, since the process may be about to end
    content: Facts | Letter
    opening: Message | None = None
    heap: Future[Message | None] | None = None  # None where the copy has failed
    connection: socket.socket | None = None  # that waits for an answer


class Inbox:
    def __init__(self, listener: socket.socket, contact: Contact, job: int) -> None:
        self.deliveries = queue.SimpleQueue[Delivery]()
        self._listener, self._contact, self._job = listener, contact, job
        self._lock = threading.Lock()
        self._wishes: dict[int, Wish] = {}
        self._news = News()
        threading.Thread(target=self._serve, daemon=True).start()

    def wish(self, pid: int, wishes: Wish) -> None:
        with self._lock:
            self._wishes[pid] = self._wishes.get(pid, Wish(0)) | wishes

    def withdraw(self, pid: int, wishes: Wish) -> None:
        with self._lock:
            if left := self._wishes.pop(pid, Wish(0)) & ~wishes:
                self._wishes[pid] = left

    @contextlib.contextmanager
    def news(self) -> Iterator[News]:
        """To add to. The job takes it with its next status."""
        with self._lock:
            yield self._news

    def take_news(self) -> News:
        with self._lock:
            news, self._news = self._news, News()
        return news

    def _serve(self) -> None:
        while True:
            with contextlib.suppress(OSError), contextlib.ExitStack() as closing:
                connection = closing.enter_context(self._listener.accept()[0])
                with contextlib.suppress(EOFError, ValueError, LookupError, TypeError):
                    if self._receive(connection):
                        closing.pop_all()

    def _receive(self, connection: socket.socket) -> bool:
        """Returns whether the connection must stay open."""
        peer = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        pid, user, _ = struct.unpack("iii", peer)
        if self._contact.owner not in (user, 0):  # root's job may have dropped its privileges
            return False
        connection.settimeout(SECONDS_FOR_OPENING)
        stream, stat = connection.makefile("rb"), processes.stat(pid)
        if not hmac.compare_digest(stream.read(TOKEN_LENGTH), self._contact.token.encode()):
            return False
        if stream.peek(1).startswith(b"{"):
            letter = from_json(Letter, json.loads(stream.readline()))
            waits = letter.topic == Topic.FINISH
            self.deliveries.put(
                Delivery(pid, stat, letter, connection=connection if waits else None)
            )
            return waits
        opening = Message(stream)
        delivery = Delivery(pid, stat, facts := read_facts(opening), opening)
        if facts.has_heap:
            delivery.heap = Future()
            arguments = connection, stream, delivery.heap
            threading.Thread(target=_read_heap, args=arguments, daemon=True).start()
        self.deliveries.put(delivery)
        if facts.occasion == Occasion.STATUS:
            self._answer(connection, pid)
        return facts.has_heap

    def _answer(self, connection: socket.socket, pid: int) -> None:
        with self._lock:
            wishes = self._wishes.pop(pid, Wish(0))
        news = self.take_news() if pid == self._job and self._contact.is_watch else News()
        content = encode(news) if news != News() else b""
        connection.sendall(struct.pack("=BI", wishes, len(content)) + content)


def encode(news: News) -> bytes:
    return json.dumps(to_json(news)).encode()


def _read_heap(connection: socket.socket, stream: IO[bytes], heap: Future[Message | None]) -> None:
    message = None
    with contextlib.suppress(OSError, EOFError, ValueError, MemoryError), connection, stream:
        connection.settimeout(SECONDS_FOR_HEAP)
        message = Message(stream)
    heap.set_result(message)
