"""The --format and -o options."""

import argparse
import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from graphtrace.reports.style import wants_colour

if TYPE_CHECKING:
    from graphtrace.reports.report import Report

FORMATS = ("text", "json", "html")


def add_arguments(parser: argparse.ArgumentParser, formats: tuple[str, ...] = FORMATS) -> None:
    parser.add_argument("--format", choices=formats, default="text")
    parser.add_argument(
        "-o", "--output", type=Path, metavar="FILE", help="default: standard output"
    )


def add_ignore_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--ignore",
        action="append",
        default=[],
        metavar="PATH",
        help="a holder that is meant to grow, such as replay.memory; * matches anything",
    )


def write_report(report: "Report", arguments: argparse.Namespace) -> None:
    from graphtrace.reports import text

    if arguments.format == "text":
        content = text.render(report, not arguments.output and wants_colour(sys.stdout))
    else:
        content = (
            json.dumps(report.to_dict(), indent=1)
            if arguments.format == "json"
            else report.to_html()
        )
    write(f"{content}\n".encode(errors="backslashreplace"), arguments.output)


def write(content: bytes, path: Path | None) -> None:
    from graphtrace.model.files import replacing

    if path is None:
        sys.stdout.buffer.write(content)
        sys.stdout.flush()
    elif path.exists() and not path.is_file():  # such as /dev/stdout, which a rename would replace
        path.write_bytes(content)
    else:
        with replacing(path) as file:
            file.write(content)
