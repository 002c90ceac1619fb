import argparse
import os
import time
from pathlib import Path

from graphtrace.errors import GraphtraceError

HELP = "ask every rank of a running job for a snapshot"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("directory", type=Path, metavar="DIR")
    parser.add_argument(
        "--timeout", type=float, default=60, metavar="SECONDS", help="default: %(default)s"
    )


def main(arguments: argparse.Namespace) -> int:
    """Asks through a file, not a signal, which would kill a process that has taken over the pid."""
    from graphtrace.model.files import replacing
    from graphtrace.supervisor import directory

    folder = arguments.directory
    waiting = {s["stem"]: s for s in directory.statuses(folder)[0] if directory.is_running(s)}
    if not waiting:
        raise GraphtraceError(f"no running job is being watched in {folder}")
    request = os.urandom(8).hex()
    with replacing(folder / directory.DUMP_REQUEST) as file:
        os.fchmod(file.fileno(), 0o644)  # the job may be another user's
        file.write(request.encode())

    deadline = time.monotonic() + arguments.timeout
    while waiting and time.monotonic() < deadline:
        time.sleep(0.2)
        for status in directory.statuses(folder)[0]:
            if status["stem"] in waiting and (status["dump"] == request or status["finished"]):
                suffix = directory.DUMP if status["dump"] == request else directory.SNAPSHOT
                print(directory.file_of(waiting.pop(status["stem"]), suffix), flush=True)
    if waiting:
        ranks = ", ".join(str(status["rank"]) for status in waiting.values())
        raise GraphtraceError(f"no answer within {arguments.timeout:g} s from rank {ranks}")
    return 0
