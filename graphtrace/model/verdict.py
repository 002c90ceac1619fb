"""What the judge can say of a holder. The values are part of the JSON report."""

from enum import StrEnum


class Status(StrEnum):
    LEAK = "leak"
    GROWING = "growing"
    HOLDER = "holder"


class Reason(StrEnum):
    GRAPHS_PILE_UP = "graphs_pile_up"
    GRAPHS_UNUSED = "graphs_unused"
    NEVER_USED_AGAIN = "never_used_again"
    PINS_BUFFERS = "pins_buffers"
    UNREACHABLE = "unreachable"
    HAS_BECOME_LARGE = "has_become_large"
    NATIVE_LEAK = "native_leak"
    GREW = "grew"  # in reports of release 0.1, which gave no reasons

    READ_AGAIN = "read_again"
    EMPTIED = "emptied"
    ENDS_IN_RESULT = "ends_in_result"
    BOUNDED = "bounded"
    OCCASIONAL = "occasional"
    GREW_ONCE = "grew_once"
    SLOW = "slow"
    AWAITS_BACKWARD = "awaits_backward"
    AWAITS_COLLECTOR = "awaits_collector"
    LIBRARY_AT_WORK = "library_at_work"
    FILLS_BUFFER = "fills_buffer"
    FILE_PAGES = "file_pages"
    COPIED_BY_WORKERS = "copied_by_workers"
    NATIVE_GROWTH = "native_growth"

    NO_GROWTH = "no_growth"
    STOPPED = "stopped"
    ONE_PASS = "one_pass"
    SCRATCH = "scratch"

    @property
    def blames_graphs(self) -> bool:
        return self in (Reason.GRAPHS_PILE_UP, Reason.GRAPHS_UNUSED)

    @property
    def status(self) -> Status:
        if self in _LEAKS:
            return Status.LEAK
        return Status.HOLDER if self in _HOLDERS else Status.GROWING


_LEAKS = {
    Reason.GRAPHS_PILE_UP,
    Reason.GRAPHS_UNUSED,
    Reason.NEVER_USED_AGAIN,
    Reason.PINS_BUFFERS,
    Reason.UNREACHABLE,
    Reason.HAS_BECOME_LARGE,
    Reason.NATIVE_LEAK,
    Reason.GREW,
}
_HOLDERS = {Reason.NO_GROWTH, Reason.STOPPED, Reason.ONE_PASS, Reason.SCRATCH}
