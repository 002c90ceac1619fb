import argparse
from pathlib import Path

from graphtrace.cli import output
from graphtrace.cli.report import open_snapshot

HELP = "report what grew between two snapshots"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("earlier", type=Path)
    parser.add_argument("later", type=Path)
    output.add_arguments(parser)
    output.add_ignore_argument(parser)


def main(arguments: argparse.Namespace) -> int:
    earlier = open_snapshot(arguments.earlier)
    output.write_result(open_snapshot(arguments.later).diff(earlier, arguments.ignore), arguments)
    return 0
