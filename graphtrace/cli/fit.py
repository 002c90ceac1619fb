import argparse
import os
import signal
import sys
from pathlib import Path

from graphtrace.cli import output, program
from graphtrace.model import units

HELP = "find the largest batch, or other size, that fits in memory"
STEPS = 4


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--memory", type=output.size, metavar="SIZE", help="such as 24GiB; default: what is free"
    )
    parser.add_argument("--steps", type=int, default=STEPS, metavar="N", help="of each run")
    parser.add_argument("--sizes", type=sizes, default=(), metavar="A,B,C", help="default: 2,3,4")
    output.add_arguments(parser)
    program.add_arguments(parser)


def sizes(text: str) -> list[int]:
    return list(map(int, text.split(",")))


def main(arguments: argparse.Namespace) -> int:
    from graphtrace.cli import trial
    from graphtrace.reports.fit import Fit
    from graphtrace.runtime.output import end_progress, say, show_progress
    from graphtrace.scaling.search import Search
    from graphtrace.scaling.trace import Run

    chosen, runs = program.chosen(arguments), list[int]()
    if chosen.is_command or chosen.words[0] == "-":
        arguments.parser.error("name a script, or a module after -m")
    if not any(trial.PLACEHOLDER in each for each in chosen.words[1:]):
        example = f"{Path(chosen.words[0]).name} --batch-size {trial.PLACEHOLDER}"
        arguments.parser.error(f"no argument has {trial.PLACEHOLDER}, as in: {example}")
    if arguments.steps < 1:
        arguments.parser.error("--steps must be 1 or more")

    def run(n: int) -> Run:
        runs.append(n)
        (show_progress if os.isatty(2) else say)(f"fit: run {len(runs)}, at n = {n:,}")
        return trial.run(chosen, n, arguments.steps)

    for number in (signal.SIGTERM, signal.SIGHUP):  # so that the script is ended too
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    try:
        found = Fit(**vars(Search(run, arguments.memory, arguments.sizes).result()))
    finally:
        end_progress()
    found.notes.append(
        f"the script's start-up ran {units.counted(len(runs), 'time')}, with all that it writes"
    )
    output.write_result(found, arguments)
    return 0
