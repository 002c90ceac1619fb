"""What /proc says of a process."""

import os
import time
from typing import NamedTuple

PF_FORKNOEXEC = 0x40
COPY_NAME = b"(graphtrace-copy"  # from csrc/capture/copy.cpp


class Stat(NamedTuple):
    parent: int
    ticks_at_start: int  # tells it from a later process with its pid
    is_dead: bool
    is_capture: bool  # a copy of a job's process
    is_forked: bool  # and has not called exec()

    @property
    def started(self) -> float:
        age = time.clock_gettime(time.CLOCK_BOOTTIME) - self.ticks_at_start / os.sysconf(
            "SC_CLK_TCK"
        )
        return time.time() - age


def read(pid: int, name: str) -> bytes:
    """Nothing if the process has gone, or is another user's."""
    try:
        with open(f"/proc/{pid}/{name}", "rb") as file:
            return file.read()
    except OSError:
        return b""


def stat(pid: int) -> Stat | None:
    name, _, rest = read(pid, "stat").rpartition(b")")
    if not (fields := rest.split()):
        return None
    # A process whose first thread has ended shows as a zombie while its other threads run.
    is_dead = fields[0] in b"ZX" and int(fields[17]) < 2
    is_forked = bool(int(fields[6]) & PF_FORKNOEXEC)
    # A copy asks for no signal at its end, even before it has its name. An orphan is given one.
    is_capture = is_forked and (not int(fields[35]) or name.endswith(COPY_NAME))
    return Stat(int(fields[1]), int(fields[19]), is_dead, is_capture, is_forked)


def is_alive(pid: int, then: Stat | None) -> bool:
    now = stat(pid)
    return bool(now and then and not now.is_dead and now.ticks_at_start == then.ticks_at_start)


def pid_namespace() -> int:
    return os.stat("/proc/self/ns/pid").st_ino if os.path.exists("/proc/self/ns/pid") else 0
