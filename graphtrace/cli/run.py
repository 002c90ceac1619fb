import argparse
import os
from pathlib import Path

from graphtrace.cli import output, program

HELP = "run a script or a command, and report what holds its memory"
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
        help=f"exit with {LEAKED} if the job succeeds but leaks",
    )
    output.add_ignore_argument(parser)
    program.add_arguments(parser)


def main(arguments: argparse.Namespace) -> int:
    from graphtrace.cli.job import Job
    from graphtrace.model.messages import Letter, Orders, Topic
    from graphtrace.model.settings import ignore_rules
    from graphtrace.runtime import contacts
    from graphtrace.runtime.output import say

    if not all(arguments.ignore):
        arguments.parser.error("--ignore takes a path, such as replay.memory")
    chosen, ignore = program.chosen(arguments), ignore_rules(arguments.ignore)
    contact, listener = contacts.listen(arguments.output.absolute(), is_watch=False)
    environment = dict(os.environ)
    contacts.pass_on([*contacts.inherited(), contact], environment)
    job = Job(chosen.command_line(), environment)
    try:
        orders = Orders(contact, listener, job.pid, os.getpid(), ignore)
        os.waitpid(contacts.start_supervisor(orders), 0)
    except OSError as error:
        say(f"not watching: {error}")
    exit_code = job.wait()

    with job.until_interrupted():
        letter = Letter(Topic.FINISH, exit_code=exit_code)
        news = contacts.send(contact, letter, contacts.LONGEST_FINISH_SECONDS)
        if news is None:
            say("the supervisor has gone, so there is no report")
        if arguments.fail_on_leak and exit_code == 0:
            if news and news.has_leaks:
                return LEAKED
            if not news or news.has_gaps or (chosen.is_command and not news.saw_torch):
                return NOT_WATCHED
        return job.exit_likewise(exit_code)
    return job.exit_likewise(exit_code or NOT_WATCHED * arguments.fail_on_leak)
