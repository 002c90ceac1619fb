"""The arguments that say what to run: a script, a module after -m, or a command after --."""

import argparse
import os
import stat
import sys
from dataclasses import dataclass


@dataclass(frozen=True)
class Program:
    words: list[str]
    is_module: bool = False
    is_command: bool = False

    def command_line(self) -> list[str]:
        """A script gets this interpreter, with the options that it was started with."""
        if self.is_command:
            return self.words
        options = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv)]
        if options and options[-1].endswith("m"):  # of `-m graphtrace`, perhaps as in -um
            options[-1:] = [options[-1][:-1]] * (options[-1] != "-m")
        return [sys.executable, *options, *["-m"] * self.is_module, *self.words]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-m", dest="module", nargs=argparse.REMAINDER, help="run a module, as python -m does"
    )
    parser.add_argument("script", nargs=argparse.REMAINDER, help="the script, and its arguments")


def chosen(arguments: argparse.Namespace) -> Program:
    is_module = arguments.module is not None
    words: list[str] = (arguments.module or []) + arguments.script
    is_after_dashes = not is_module and words[:1] == ["--"]
    words = words[is_after_dashes:]
    if not words and not is_module and _has_piped_input():
        words = ["-"]
    if not words:
        arguments.parser.error("name a script, a module after -m, or a command after --")
    if is_after_dashes and not words[0].endswith(".py"):
        return Program(words, is_command=True)
    if not is_module and words[0] != "-":
        os.stat(words[0])
    return Program(words, is_module)


def _has_piped_input() -> bool:
    mode = os.fstat(0).st_mode if sys.stdin else 0
    return stat.S_ISFIFO(mode) or stat.S_ISREG(mode)
