"""Follows a process tree's memory, from the kernel's readings and what its processes say."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from graphtrace.host import causes
from graphtrace.host.causes import Causes
from graphtrace.model.host import Cause, Figures, Host, HostProcess, Resident
from graphtrace.model.series import Point, Series

MOST_CAPTURES, MOST_PROCESSES, MOST_PATHS = 16, 200, 4
NEARLY_FULLEST = 0.97  # of two such moments the later says more
SECONDS_TO_START, SECONDS_OF_SILENCE, SECONDS_BETWEEN_SAMPLES = 3.0, 1.0, 0.1


class Usage(NamedTuple):
    """One process, as the kernel has it."""

    name: str
    parent: int
    is_forked: bool  # and has not called exec()
    resident: Resident
    share: Resident  # each page divided among the processes that have it


class TreeReading(NamedTuple):
    time: float
    processes: dict[int, Usage]


class Word(NamedTuple):
    """What a process said of itself. Unlike a reading, it has its tensors of the same moment."""

    time: float
    step: int
    resident: Resident
    tensors: int


@dataclass(eq=False)
class Member:
    pid: int
    first_seen: float
    name: str = ""
    word: Word | None = None
    inherited: int | None = None  # a forked child's anonymous memory at first
    start: "State | None" = None  # for one that has no captures
    captures: list[Figures] = field(default_factory=list)
    paths: Mapping[Cause, list[str]] = field(default_factory=dict)

    def examined(self, seen: Figures, paths: Mapping[Cause, list[str]]) -> None:
        self.captures.append(seen)
        sizes = [each.resident.anonymous + each.mapped for each in self.captures]
        if sizes[-1] >= NEARLY_FULLEST * max(sizes):
            self.paths = paths
        if len(self.captures) > MOST_CAPTURES:
            self.captures.remove(min(self.captures[1:-1], key=lambda e: sum(e.resident)))

    def like(self, resident: Resident, tensors: int) -> Figures | None:
        def distance(seen: Figures) -> int:
            pairs = zip((*seen.resident, seen.tensors), (*resident, tensors), strict=True)
            return sum(abs(a - b) for a, b in pairs)

        return min(reversed(self.captures), key=distance, default=None)


class State(NamedTuple):
    """One process in one sample."""

    member: Member
    name: str
    resident: Resident
    share: Resident
    tensors: int

    @property
    def own(self) -> int:
        """The anonymous memory that it has allocated itself."""
        return max(self.resident.anonymous - (self.member.inherited or 0), 0)

    @property
    def fullness(self) -> int:
        """Without libraries, whose pages come and go with what other programs do."""
        maps_data = any(each.mapped >= causes.SMALLEST_MAPPED for each in self.member.captures)
        return self.share.anonymous + self.share.shared + self.resident.file * maps_data

    def causes(self, seen: Figures | None) -> Causes:
        parts = causes.anonymous_causes(self.resident.anonymous, self.tensors, seen)
        return parts + causes.mapped_causes(self.share, self.resident, seen)


class Copied(NamedTuple):
    """What forked children have copied from one parent, at its most."""

    bytes: int
    children: int


class TreeMemory:
    def __init__(self) -> None:
        self.copied: dict[int, Copied] = {}  # by the parent's pid
        self._members: dict[int, Member] = {}
        self._reading = TreeReading(0, {})
        self._fullest: list[State] = []
        self._highest, self._time, self._step = 0, 0.0, 0
        self._timeline, self._sampled_at = Series(), 0.0

    def member(self, pid: int, time: float) -> Member:
        """What a process said last may be heard after a reading has found it gone."""
        if pid not in self._members:
            ended = (each.member for each in self._fullest if each.member.pid == pid)
            self._members[pid] = next(ended, Member(pid, time))
        return self._members[pid]

    def read(self, reading: TreeReading) -> None:
        self._reading, everyone = reading, reading.processes
        self._members = {
            pid: each
            for pid, each in self._members.items()
            if pid in everyone or each.first_seen > reading.time - SECONDS_OF_SILENCE
        }
        families = defaultdict(list)
        for pid, usage in everyone.items():
            member = self.member(pid, reading.time)
            if usage.is_forked and (parent := everyone.get(usage.parent)):
                if member.inherited is None:
                    member.inherited = min(usage.resident.anonymous, parent.resident.anonymous)
                families[usage.parent].append((usage, member.inherited))
            elif not usage.is_forked:
                member.inherited = None
        for pid, children in families.items():
            size = everyone[pid].share.anonymous - everyone[pid].resident.anonymous
            size += sum(u.share.anonymous - max(u.resident.anonymous - n, 0) for u, n in children)
            self.copied[pid] = max(self.copied.get(pid, Copied(0, 0)), Copied(size, len(children)))
        self._sample(reading.time)

    def hear(self, member: Member, word: Word, is_capture: bool) -> None:
        self._members[member.pid], member.word = member, word
        self._step = max(self._step, word.step)
        if is_capture or word.time >= self._sampled_at + SECONDS_BETWEEN_SAMPLES:
            self._sample(word.time)

    def _state(self, member: Member, time: float) -> State | None:
        usage, word = self._reading.processes.get(member.pid), member.word
        is_fresh = word and abs(time - word.time) < SECONDS_OF_SILENCE
        if not usage:
            return None
        if not word or not is_fresh:
            return State(member, usage.name, usage.resident, usage.share, 0)
        changes = zip(usage.share, word.resident, usage.resident, strict=True)
        share = Resident(*(max(part + now - then, 0) for part, now, then in changes))
        return State(member, usage.name, word.resident, share, word.tensors)

    def _sample(self, time: float) -> None:
        states = [each for m in self._members.values() if (each := self._state(m, time))]
        if not states:
            return
        for state in states:
            member = state.member
            if not member.start or time < member.first_seen + SECONDS_TO_START:
                member.start = state
        total, self._sampled_at = sum(sum(each.share) for each in states), time
        own = sum(each.fullness for each in states)
        self._highest = max(self._highest, own)
        if own >= NEARLY_FULLEST * self._highest:
            self._fullest, self._time = states, time
        self._timeline.add(Point(time, self._step, total))

    def section(self) -> Host | None:
        if not (states := self._fullest):
            return None
        total = sum(sum(each.share) for each in states)
        found = Host(self._time, total, 0, [], [], list(self._timeline.points))
        now, growth, paths = Causes(), Causes(), defaultdict[Cause, list[str]](list)
        # Between captures, or in a sample that is partly stale, this may come out below zero.
        copied = sum(each.share.anonymous - each.own for each in states)
        children = sum(each.member.inherited is not None for each in states)
        for state in sorted(states, key=lambda each: -sum(each.share)):
            member, seen = state.member, state.member.like(state.resident, state.tensors)
            own, gained = _own_and_gained(state, seen)
            if member.inherited is not None and copied > 0:
                gained[Cause.COPY_ON_WRITE] = copied // children
            now.update(own)
            growth.update(gained)
            name = member.name or f"{'fork of ' * (member.inherited is not None)}{state.name}"
            found.processes.append(HostProcess(name, member.pid, sum(state.share), gained.total()))
            for cause, names in member.paths.items():
                paths[cause] = list(dict.fromkeys(paths[cause] + names))[:MOST_PATHS]
            if seen:
                found.trimmable += max(own[Cause.FREED] - seen.reused, 0)
                found.caches += causes.known_caches(member.captures[0], seen)
        now[Cause.COPY_ON_WRITE if children and copied > 0 else Cause.NATIVE] += copied
        found.growth, found.caches = growth.total(), sorted(set(found.caches))
        found.causes = causes.shares(now, growth, paths)
        found.processes = _with_the_rest_as_one(found.processes)
        return found


def _own_and_gained(state: State, seen: Figures | None) -> tuple[Causes, Causes]:
    member = state.member
    if member.inherited is not None:
        own = causes.mapped_causes(state.share, state.resident, seen) + _since_fork(state, seen)
        return own, own.copy()
    own, gained = state.causes(seen), state.causes(seen)
    if member.captures:
        first = member.captures[0]
        before = causes.causes_at(first)
        # Its part of the libraries changes with the number of processes that use them.
        before[Cause.LIBRARIES] = own[Cause.LIBRARIES]
        gained.subtract(before)
    else:
        gained.subtract((member.start or state).causes(None))
    return own, gained


def _since_fork(state: State, seen: Figures | None) -> Causes:
    """What a child has gained over its parent's capture is scaled to its own memory."""
    first = state.member.captures[0] if seen else None
    gained = causes.anonymous_causes(state.resident.anonymous, state.tensors, seen)
    gained -= _inherited(first, state.member) if first else gained.copy()
    scale = min(state.own / max(gained.total(), 1), 1)
    parts = Causes({cause: int(scale * size) for cause, size in gained.items()})
    parts[Cause.NATIVE if seen else Cause.UNEXAMINED] += state.own - parts.total()
    return parts


def _inherited(first: Figures, child: Member) -> Causes:
    """A fork server has no capture. All that it has is modules, and those are mostly native."""
    if first.pid != child.pid:
        return causes.causes_at(first)
    whole, left, parts = causes.causes_at(first), child.inherited or 0, Causes()
    for cause in (Cause.NATIVE, Cause.OBJECTS, Cause.FREED):
        parts[cause] = min(whole[cause], left)
        left -= parts[cause]
    return parts


def _with_the_rest_as_one(processes: list[HostProcess]) -> list[HostProcess]:
    shown, rest = processes[:MOST_PROCESSES], processes[MOST_PROCESSES:]
    sizes = sum(each.bytes for each in rest), sum(each.growth for each in rest)
    return shown + [HostProcess(f"{len(rest):,} others", 0, *sizes)] * bool(rest)


def joined(hosts: list[Host]) -> Host | None:
    """Of trees that separate supervisors watched. The timeline is the largest one's."""
    if len(hosts) < 2:
        return next(iter(hosts), None)
    now, growth, paths = Causes(), Causes(), defaultdict[Cause, list[str]](list)
    for share in (share for each in hosts for share in each.causes):
        now[share.cause] += share.bytes
        growth[share.cause] += share.growth
        paths[share.cause] = list(dict.fromkeys(paths[share.cause] + share.paths))[:MOST_PATHS]
    largest = max(hosts, key=lambda each: each.bytes)
    processes = sorted((p for each in hosts for p in each.processes), key=lambda p: -p.bytes)
    return Host(
        *(largest.time, now.total(), growth.total(), causes.shares(now, growth, paths)),
        _with_the_rest_as_one(processes),
        largest.timeline,
        sum(each.trimmable for each in hosts),
        sorted({cache for each in hosts for cache in each.caches}),
        any(each.was_killed for each in hosts),
        largest.shm_bytes,
        any(each.shm_ran_out for each in hosts),
    )
