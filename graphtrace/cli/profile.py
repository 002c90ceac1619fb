import argparse
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from graphtrace.cli import output, program
from graphtrace.errors import GraphtraceError
from graphtrace.reports.style import wants_colour

if TYPE_CHECKING:
    from graphtrace.profiling import ScriptProfiler
    from graphtrace.reports.profile import Profile

HELP = "run a script, and explain its highest peak and how to lower it"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--step", type=int, metavar="N", help="only this step, counting from 1")
    parser.add_argument("--format", choices=(*output.FORMATS, "patch"), default="text")
    parser.add_argument(
        "--memory", type=output.size, metavar="SIZE", help="checkpoint only enough to reach this"
    )
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        metavar="FILE",
        help="default: standard error, or output for a patch",
    )
    program.add_arguments(parser)


def main(arguments: argparse.Namespace) -> int:
    if arguments.step is not None and arguments.step < 1:
        arguments.parser.error("steps count from 1")
    profilers: list[ScriptProfiler] = []
    failures: list[GraphtraceError] = []
    path, stderr = arguments.output and arguments.output.absolute(), sys.stderr

    def show(profile: "Profile") -> None:
        if arguments.format == "patch":
            output.write(profile.patch.encode(errors="surrogateescape"), path)
            return
        content = output.formatted(profile, arguments.format, not path and wants_colour(stderr))
        if path:
            output.write(f"{content}\n".encode(errors="backslashreplace"), path)
        else:
            print(content, file=stderr, flush=True)

    def start() -> None:
        from graphtrace.profiling import ScriptProfiler

        try:
            profilers.append(ScriptProfiler(arguments.step, show, arguments.memory))
        except GraphtraceError as error:
            failures.append(error)

    from graphtrace.runtime import errors, script

    chosen = program.chosen(arguments)
    if chosen.is_command:
        arguments.parser.error("name a script, or a module after -m")
    error = script.execute(chosen.words, chosen.is_module, start)
    try:
        if not profilers:
            raise failures[0] if failures else GraphtraceError("the program did not import torch")
        profilers[0].finish(error)
    except GraphtraceError:
        if not errors.is_failure(error):
            raise
    return script.exit_status(error)
