import argparse
import os
import shlex
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from graphtrace.cli import script
from graphtrace.reports.style import printable, wants_colour

if TYPE_CHECKING:
    from graphtrace.model.finding import Finding
    from graphtrace.watcher.watcher import Watcher

HELP = "run a script, and report what holds its memory"
LEAKED, NOT_WATCHED = 3, 2


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        default=Path("graphtrace-out"),
        metavar="DIR",
        help="where the files go (default: %(default)s)",
    )
    parser.add_argument(
        "--fail-on-leak",
        action="store_true",
        help=f"exit with {LEAKED} if the script succeeds but leaks",
    )
    script.add_arguments(parser)


def main(arguments: argparse.Namespace) -> int:
    folder, pid, stderr = arguments.output.absolute(), os.getpid(), sys.stderr
    watchers: list[Watcher] = []
    is_running = True

    def say(message: str) -> None:
        if not stderr.closed:
            print(message, file=stderr, flush=True)

    def on_leak(leak: "Finding") -> None:
        from graphtrace.reports import wording

        if is_running:
            say(printable(f"graphtrace: leak: {wording.headline(leak)}.{wording.time_left(leak)}"))

    def watch() -> None:
        from graphtrace.watcher.watcher import Watcher

        watchers.append(Watcher(folder, on_leak, for_command=True))

    error = script.execute(arguments, watch)
    if os.getpid() != pid:  # the script forked, and this is its child
        return script.exit_status(error)
    is_running = False
    if not watchers:
        say("graphtrace: nothing to report, since the program did not import torch")
        return script.exit_status(error)

    watchers[0].stop(error)
    if report := watchers[0].report:
        from graphtrace.reports import text

        say(f"\n{text.render(report, not stderr.closed and wants_colour(stderr))}\n")
        shown = folder if os.getcwd() != str(folder.parent) else folder.name
        say(f"To explore: graphtrace report {shlex.quote(str(shown))} --format html -o report.html")
    if arguments.fail_on_leak and script.succeeded(error) and (not report or report.leaks):
        return LEAKED if report else NOT_WATCHED
    return script.exit_status(error)
