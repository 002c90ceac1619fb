"""Starts supervisors, tells descendants of them through the environment, and writes to them."""

import contextlib
import fcntl
import json
import os
import signal
import socket
import struct
import sys
from collections.abc import MutableMapping
from pathlib import Path

from graphtrace.model.messages import ORDERS, TOKEN_LENGTH, Contact, Letter, News, Orders
from graphtrace.model.records import from_json, to_json

CONTACTS = "GRAPHTRACE_SUPERVISORS"
STARTUP = str(Path(__file__).with_name("startup"))
LONGEST_FINISH_SECONDS = 300
Environment = MutableMapping[str, str]

# It forks first, so that it is nobody's child: the job's os.wait() must not see it.
# It starts its own session, since conda's Python is built without posix_spawn's `setsid`.
_PROGRAM = """import os, sys
if os.fork(): os._exit(0)
os.setsid()
sys.path.append(sys.argv[1])
from graphtrace.supervisor.main import main
main()"""


def inherited(environment: Environment = os.environ) -> list[Contact]:
    return from_json(list[Contact], json.loads(environment.get(CONTACTS, "[]")))


def pass_on(contacts: list[Contact], environment: Environment) -> None:
    """Sets the environment that descendants attach by. With no contacts, takes it out again."""
    paths = environment["PYTHONPATH"].split(os.pathsep) if environment.get("PYTHONPATH") else []
    paths = [STARTUP] * bool(contacts) + [each for each in paths if each != STARTUP]
    values = {
        CONTACTS: json.dumps(to_json(contacts)) if contacts else "",
        "PYTHONPATH": os.pathsep.join(paths),
    }
    for name, value in values.items():
        if value:
            environment[name] = value
        else:
            environment.pop(name, None)


def listen(directory: Path, is_watch: bool) -> tuple[Contact, int]:
    """A socket that takes messages at once, before its supervisor has started."""
    token = os.urandom(TOKEN_LENGTH // 2).hex()
    contact = Contact(
        f"graphtrace-{os.urandom(12).hex()}", token, os.geteuid(), str(directory), is_watch
    )
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind("\0" + contact.address)
        listener.listen(4096)
        listener.setblocking(True)
        return contact, fcntl.fcntl(listener, fcntl.F_DUPFD_CLOEXEC, 10)


def start_supervisor(orders: Orders) -> int:
    """Returns a pid to wait for, which ends at once. Closes the listener."""
    environment = dict(os.environ)
    pass_on([], environment)
    # Thread pools are what hangs under a tight `ulimit -v`.
    environment |= {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}
    environment[ORDERS] = json.dumps(to_json(orders))
    quiet = (0, 1) if orders.command else (0, 1, 2)
    try:
        return os.posix_spawn(
            sys.executable,
            [sys.executable, "-P", "-c", _PROGRAM, str(Path(__file__).parents[2])],
            environment,
            file_actions=[
                *((os.POSIX_SPAWN_OPEN, number, os.devnull, os.O_RDWR, 0) for number in quiet),
                (os.POSIX_SPAWN_DUP2, orders.listener, 3),
            ],
            # It ends when the job has ended, and not with it.
            setpgroup=0,
            setsigmask=signal.valid_signals(),
        )
    finally:
        os.close(orders.listener)


def send(contact: Contact, letter: Letter, seconds: float = 0) -> News | None:
    """Waits that long for an answer. None if the supervisor gives none."""
    with (
        contextlib.suppress(ConnectionError, BlockingIOError, ValueError),
        socket.socket(socket.AF_UNIX) as connection,
    ):
        connection.setblocking(False)
        connection.connect("\0" + contact.address)
        peer = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        if struct.unpack("iii", peer)[1] != contact.owner:
            return None
        line = f"{contact.token}{json.dumps(to_json(letter))}\n"
        connection.sendall(line.encode(), socket.MSG_NOSIGNAL)
        if seconds:
            # The kernel's timeout, so that a TimeoutError can only be from the job's own handler.
            connection.setblocking(True)
            limit = struct.pack("ll", int(seconds), 0)
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, limit)
            return from_json(
                News, json.loads(b"".join(iter(lambda: connection.recv(1 << 20), b"")))
            )
    return None
