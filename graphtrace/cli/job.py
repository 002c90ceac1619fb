"""The job as a child process, which gets each signal once and whose exit status becomes ours."""

import contextlib
import os
import resource
import signal
import sys
import time
from collections.abc import Iterator

from graphtrace.model import processes

PASSED_ON = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGALRM}
PASSED_ON |= {signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU, signal.SIGWINCH, signal.SIGABRT}
SECONDS_TO_REACH_ALL = 0.05


class Witness:
    """An idle process beside the job, which tells a signal to us from a signal to the whole job.

    A terminal, torchrun and Slurm signal every process. Passing that on would run the job's handler
    twice. It has the job's arguments, so that `pkill -f` takes the two alike.
    """

    def __init__(self, command: list[str]) -> None:
        reading, self._writing = os.pipe()
        quiet = [(os.POSIX_SPAWN_CLOSE, number) for number in (1, 2)]
        wait = "import os; os.closerange(1, 1 << 16); os.read(0, 1)"
        self._pid = os.posix_spawn(
            sys.executable,
            [sys.executable, "-I", "-S", "-c", wait, *command[1:]],
            {name: value for name, value in os.environ.items() if name == "LD_LIBRARY_PATH"},
            file_actions=[(os.POSIX_SPAWN_DUP2, reading, 0), *quiet],
            setsigmask=signal.valid_signals(),
        )
        os.close(reading)

    def has_had(self, number: int) -> bool:
        for line in processes.read(self._pid, "status").splitlines():
            if line.startswith(b"ShdPnd:"):
                return bool(int(line.split()[1], 16) >> (number - 1) & 1)
        return False

    def close(self) -> None:
        os.kill(self._pid, signal.SIGKILL)
        os.waitpid(self._pid, 0)
        os.close(self._writing)


class Job:
    def __init__(self, command: list[str], environment: dict[str, str]) -> None:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        self._command = command
        self._mask = signal.pthread_sigmask(signal.SIG_BLOCK, {*PASSED_ON, signal.SIGCHLD})
        self._witness = self._new_witness()  # first, or an early signal would come twice
        self.pid = os.posix_spawnp(
            command[0],
            command,
            environment,
            setsigmask=self._mask,
            setsigdef=(signal.SIGPIPE, signal.SIGXFSZ),  # which Python has ignored
        )

    def wait(self) -> int:
        """The exit code, or the negative of the signal that ended it."""
        witness = self._witness
        while not (ended := os.waitpid(self.pid, os.WNOHANG))[0]:
            number = signal.sigwait({*PASSED_ON, signal.SIGCHLD})
            if number == signal.SIGCHLD:
                continue
            time.sleep(SECONDS_TO_REACH_ALL)
            if witness and witness.has_had(number):
                used = witness
                witness = self._new_witness()
                also_had = {each for each in signal.sigpending() & PASSED_ON if used.has_had(each)}
                for each in also_had:
                    signal.sigwait({each})
                used.close()
                # A job that has left our process group did not get what was sent to the group.
                if os.getpgid(self.pid) == os.getpgrp():
                    continue
            os.kill(self.pid, number)
        if witness:
            witness.close()
        return os.waitstatus_to_exitcode(ended[1])

    def _new_witness(self) -> Witness | None:
        try:
            return Witness(self._command)
        except OSError:
            return None

    @contextlib.contextmanager
    def until_interrupted(self) -> Iterator[None]:
        """Ctrl-C ends the block early. Other signals stay blocked, so that the report gets out."""
        while signal.sigtimedwait(PASSED_ON, 0):
            continue
        with contextlib.suppress(KeyboardInterrupt):
            signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGINT})
            yield

    @staticmethod
    def exit_likewise(exit_code: int) -> int:
        if exit_code < 0:
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # the job has left its own
            if exit_code != -signal.SIGKILL:
                signal.signal(-exit_code, signal.SIG_DFL)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, {-exit_code})
            os.kill(os.getpid(), -exit_code)
        return exit_code if exit_code >= 0 else 128 - exit_code  # a container's first process
