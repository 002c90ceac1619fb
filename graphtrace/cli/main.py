import argparse
import os
import sys

from graphtrace import __version__
from graphtrace.cli import build, diff, doctor, dump, fit, profile, report, run
from graphtrace.errors import GraphtraceError
from graphtrace.reports.style import printable

VERBS = (run, profile, fit, report, diff, dump, build, doctor)


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="graphtrace", description="Names the variable that keeps PyTorch memory alive."
    )
    parser.add_argument("--version", action="version", version=f"graphtrace {__version__}")
    verbs = parser.add_subparsers(required=True, metavar="VERB")
    for verb in VERBS:
        name = verb.__name__.rpartition(".")[2]
        own = verbs.add_parser(name, help=verb.HELP, description=verb.HELP, allow_abbrev=False)
        own.set_defaults(verb=verb, parser=own)
        verb.add_arguments(own)
    arguments = parser.parse_args()
    try:
        status: int = arguments.verb.main(arguments)
        return status
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except GraphtraceError as error:
        message = str(error)
    except OSError as error:
        message = f"{error.filename}: {error.strerror}" if error.filename else str(error)
    print("graphtrace:", "\n".join(map(printable, message.splitlines())), file=sys.stderr)
    return 2
