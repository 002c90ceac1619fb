"""The --format and -o options."""

import argparse
import json
import sys
from pathlib import Path
from typing import Any, Protocol

from graphtrace.model import units
from graphtrace.reports.style import wants_colour

FORMATS = ("text", "json", "html")


class Result(Protocol):
    def render(self, colour: bool = False) -> str: ...

    def to_dict(self) -> dict[str, Any]: ...

    def to_html(self) -> str: ...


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


def size(text: str) -> int:
    try:
        return units.parse_size(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def formatted(result: Result, form: str, colour: bool) -> str:
    if form == "text":
        return result.render(colour)
    return json.dumps(result.to_dict(), indent=1) if form == "json" else result.to_html()


def write_result(result: Result, arguments: argparse.Namespace) -> None:
    content = formatted(result, arguments.format, not arguments.output and wants_colour(sys.stdout))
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
