"""When the supervisor asks for a capture."""

from graphtrace.model.messages import Facts, Occasion, Wish
from graphtrace.supervisor.pace import Pace

MIB = 1 << 20


def captures(floor_at, seconds=10_000):
    pace, found = Pace(Facts(Occasion.STATUS, 0)), []
    for time in range(1, seconds):
        facts = Facts(Occasion.STATUS, time, step=10 * time, floor=floor_at(time), clock=time)
        if pace.wishes(facts) & Wish.CAPTURE:
            pace.captured(time)
            found.append(time)
    return found


def test_a_level_job_is_left_alone():
    assert captures(lambda time: 900 * MIB) == []


def test_steady_growth_is_seen_soon_and_then_ever_less_often():
    found = captures(lambda time: time * MIB)
    assert found[0] <= 3 and len(found) < 30
