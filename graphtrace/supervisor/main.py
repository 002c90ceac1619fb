"""The supervisor process, which runtime.contacts starts."""

import contextlib
import json
import os
import resource
import socket
from pathlib import Path

from graphtrace.model.messages import ORDERS, Orders
from graphtrace.model.records import from_json

LISTENER = 3


def main() -> None:
    orders = from_json(Orders, json.loads(os.environ[ORDERS]))
    os.closerange(LISTENER + 1, os.sysconf("SC_OPEN_MAX"))  # the job's pipes
    for limit in (resource.RLIMIT_AS, resource.RLIMIT_DATA, resource.RLIMIT_NOFILE):
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(limit, (resource.getrlimit(limit)[1],) * 2)
    working_folder = None
    with contextlib.suppress(OSError):
        working_folder = Path.cwd()

    # The inbox first, so that the job has its answers while SciPy loads.
    from graphtrace.supervisor.inbox import Inbox

    inbox = Inbox(socket.socket(fileno=LISTENER), orders.contact, orders.job)
    from graphtrace.supervisor.supervisor import Supervisor

    Supervisor(orders, inbox, working_folder).run()
    os._exit(0)
