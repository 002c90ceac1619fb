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
    waiting = {e.stem: e.status for e in directory.entries(folder)[0] if e.status.is_running()}
    if not waiting:
        raise GraphtraceError(f"no running job is being watched in {folder}")
    request = os.urandom(8).hex()
    with replacing(folder / directory.DUMP_REQUEST) as file:
        os.fchmod(file.fileno(), 0o644)  # the job may be another user's
        file.write(request.encode())

    deadline = time.monotonic() + arguments.timeout
    while waiting and time.monotonic() < deadline:
        time.sleep(0.2)
        for entry in directory.entries(folder)[0]:
            has_answered = entry.status.dump == request
            if entry.stem in waiting and (has_answered or entry.status.finished):
                del waiting[entry.stem]
                path = entry.file(directory.DUMP if has_answered else directory.SNAPSHOT)
                if path.exists():
                    print(path, flush=True)
    if waiting:
        names = ", ".join(status.label for status in waiting.values())
        raise GraphtraceError(f"no answer within {arguments.timeout:g} s from {names}")
    return 0
