import argparse
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from graphtrace.cli import output
from graphtrace.errors import GraphtraceError

if TYPE_CHECKING:
    from graphtrace.inspection import Snapshot

HELP = "report on a snapshot, or on a watched job's directory"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", type=Path, metavar="FILE|DIR")
    output.add_arguments(parser, (*output.FORMATS, "memory-viz", "patch"))


def main(arguments: argparse.Namespace) -> int:
    from graphtrace.reports import memory_viz
    from graphtrace.supervisor import directory, merge

    path, target = arguments.path, arguments.output
    if target and target.exists() and target.samefile(path):
        raise GraphtraceError(f"{target} is the input: choose another file for the report")
    if arguments.format == "memory-viz":
        if not target and sys.stdout.isatty():
            raise GraphtraceError("the memory-viz format is binary: add -o FILE")
        output.write(memory_viz.render(open_snapshot(path).tables), target)
        return 0
    if path.is_dir():
        report = merge.report_on(path)
    elif path.suffix == ".json":
        report = directory.read_report(path)
    else:
        report = open_snapshot(path).report()
    if arguments.format == "patch":
        from graphtrace.reports import patch

        output.write(patch.render(report, Path.cwd()).encode(errors="surrogateescape"), target)
    else:
        output.write_result(report, arguments)
    return 0


def open_snapshot(path: Path) -> "Snapshot":
    """Of a directory, the last capture of its lowest rank."""
    from graphtrace.inspection import load
    from graphtrace.supervisor import directory, merge

    if not path.is_dir():
        return load(path)
    for entry in merge.read_run(path)[0]:
        if (file := entry.file(directory.SNAPSHOT)).exists():
            return load(file)
    raise GraphtraceError(
        f"{path} has no snapshot yet: `graphtrace dump` asks a running job for one"
    )
