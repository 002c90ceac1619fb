"""Decides what is a leak, from the captures that a job's growth has prompted."""

from dataclasses import dataclass, field

import numpy as np

from graphtrace.explain.diagnosis import Diagnosis, Grown
from graphtrace.heap.ledger import Growth, Ledger
from graphtrace.model.finding import Finding
from graphtrace.snapshots.schema import Array, Author, Flag, Kind

SHORTEST_HALF_STEPS = 16
SHORTEST_HALF_SECONDS = 1.5
MOST_LEDGERS = 12
JOINING_OPS = {f"aten::{op}" for op in ("cat", "concat", "concatenate", "stack", "vstack")}


@dataclass
class Suspect:
    """Growth without steps may be a phase of loading, or one long forward pass. Time tells."""

    finding: Finding
    earlier: list[Ledger]
    texts: list[str]
    seen_at: int  # the clock
    is_certain: bool = False


@dataclass
class Verdicts:
    leaks: dict[str, Finding] = field(default_factory=dict)  # by fingerprint
    suspects: dict[str, Suspect] = field(default_factory=dict)
    stepped: list[Ledger] = field(default_factory=list)
    timed: list[Ledger] = field(default_factory=list)
    loop: list[Ledger] = field(default_factory=list)  # of the latest loop that piled things up

    def all(self) -> list[Finding]:
        return list(
            ({key: each.finding for key, each in self.suspects.items()} | self.leaks).values()
        )

    def after_step(self, now: Diagnosis) -> None:
        """While the job runs, both halves must be long enough to outlast a warm-up."""
        earlier = _spaced(self.stepped, now.ledger, "step", SHORTEST_HALF_STEPS)
        self._judge_steps(now, earlier)
        _remember(self.stepped, now.ledger)

    def after_time(self, now: Diagnosis) -> list[Finding]:
        found = self._judge_loop(
            now, _spaced(self.timed, now.ledger, "time", SHORTEST_HALF_SECONDS)
        )
        _remember(self.timed, now.ledger)
        return found

    def after_pile_up(self, now: Diagnosis) -> None:
        self._judge_loop(now, _ends(self.loop))
        self.loop.append(now.ledger)

    def close(self, now: Diagnosis, exiting: bool = False) -> None:
        """The last look at the job, or if `exiting`, at a function that is about to return."""
        step = now.ledger.step or 0
        before = [each for each in self.stepped if (each.step or 0) < step]
        warm = [each for each in before if (each.step or 0) >= min(8, step // 4)]
        known = dict(self.leaks)
        self._judge_steps(now, _ends(warm if len(warm) > 1 else before))
        for key, earlier in known.items():  # only rates between step boundaries are exact
            self.leaks[key].bytes_per_step = earlier.bytes_per_step
            self.leaks[key].nodes_per_step = earlier.nodes_per_step

        for ledgers in (self.timed, self.loop):
            self._judge_loop(now, _ends(ledgers))
        for key, suspect in list(self.suspects.items()):
            if not suspect.is_certain and not self._still_suspect(now, suspect, exiting):
                del self.suspects[key]

    def _judge_steps(self, now: Diagnosis, earlier: list[Ledger]) -> None:
        for grown in now.grown(earlier) if earlier else []:
            finding = grown.finding(since=-2)
            is_new_leak = any(grown.series[0]) and _is_recent_in_steps(grown) and grown.is_leak()
            if is_new_leak or finding.fingerprint in self.leaks:
                self.leaks[finding.fingerprint] = _detached(finding)

    def _judge_loop(self, now: Diagnosis, earlier: list[Ledger]) -> list[Finding]:
        found = []
        for grown in now.grown(earlier) if earlier else []:
            if not grown.growth.has_steps and _is_loop_leak(grown):
                finding = _detached(grown.finding())
                known = self.suspects.get(finding.fingerprint)
                self.suspects[finding.fingerprint] = Suspect(
                    finding,
                    earlier,
                    grown.holding.texts,
                    now.ledger.clock,
                    bool(known and known.is_certain),
                )
                found.append(finding)
        return found

    def _still_suspect(self, now: Diagnosis, suspect: Suspect, exiting: bool) -> bool:
        if suspect.seen_at != now.ledger.clock:
            self._judge_loop(now, suspect.earlier)
            suspect = self.suspects[suspect.finding.fingerprint]
        finding = suspect.finding
        if suspect.seen_at != now.ledger.clock:
            # It has stopped, or gone. Graphs that no backward() ever used were a leak all the same.
            return finding.kind == "graph" and now.ledger.last_backward < suspect.seen_at
        if not exiting or "()" not in finding.paths[0]:
            return True
        suspect.is_certain = finding.bytes >= finding.shared_bytes and finding.exact
        # What a function returns is a result, unless it piled up graphs on the way.
        return suspect.is_certain or (finding.kind == "graph" and finding.paths[0].endswith("]"))


def growing_frames(now: Diagnosis, earlier: Ledger) -> list[int]:
    """The addresses of the user's running functions whose locals have grown."""
    heap, growth = now.heap, Growth([earlier, now.ledger])
    growing = [text for text in now.ledger.amounts if "()." in text and growth.grows(text)]
    frames = np.flatnonzero(
        (heap.vertices.kind == Kind.FRAME) & (heap.vertices.author == Author.USER)
    )
    return [
        heap.vertices.address.item(frame)
        for frame in frames.tolist()
        if any(text.startswith(heap.name_of(frame)) for text in growing)
    ]


def has_growth(now: Diagnosis, earlier: Ledger) -> bool:
    """Whether something is growing that could become a leak."""
    return any(each.is_leak() for each in now.grown([earlier]))


def _detached(finding: Finding) -> Finding:
    """Explained now, so that it does not keep its whole capture alive."""
    assert finding.explanation
    return finding


def _remember(ledgers: list[Ledger], ledger: Ledger) -> None:
    ledgers.append(ledger)
    del ledgers[:-MOST_LEDGERS]


def _spaced(ledgers: list[Ledger], now: Ledger, axis: str, gap: float) -> list[Ledger]:
    found = [now]
    for ledger in reversed(ledgers):
        if len(found) < 3 and getattr(found[0], axis) - getattr(ledger, axis) >= gap:
            found.insert(0, ledger)
    return found[:2] if len(found) == 3 else []


def _ends(ledgers: list[Ledger]) -> list[Ledger]:
    """The two that begin the halves of the span from the first to now."""
    ledgers = ledgers[-4:]
    return (
        [ledgers[0], ledgers[max(1, (len(ledgers) - 1) // 2 + (len(ledgers) > 3))]]
        if len(ledgers) > 1
        else []
    )


def _is_recent_in_steps(grown: Grown) -> bool:
    """A warm-up that has ended grew through both halves too."""
    heap, (*_, previous, now) = grown.heap, grown.growth.ledgers
    steps = np.concatenate([heap.buffers.step[grown.buffers], heap.nodes.step[grown.nodes]])
    if not grown.growth.has_steps or steps.max(initial=-1) < 0:
        return grown.growth.has_steps
    assert now.step is not None and previous.step is not None
    return bool(now.step - steps.max() <= max(2, (now.step - previous.step) // 4))


def _is_loop_leak(grown: Grown) -> bool:
    heap, tree = grown.heap, grown.evidence.tree
    sizes = [amount.bytes for amount in grown.series]
    if not any(grown.series[0]) or sizes != sorted(sizes) or not grown.is_leak():
        return False
    root = grown.holding.paths[0].partition("()")[0]
    if root.endswith(".forward"):
        return False  # one forward pass, however long
    if grown.nodes_grow:
        return not _was_one_pass(grown)
    if heap.moment.step is not None:
        return False  # an evaluation that gathers its outputs, between steps

    # Building or loading a model, or data, is not a leak.
    edges = tree.edges_down_to(int(grown.holding.edges[0]))
    first, target = tree.target[edges[0]], tree.target[edges[-1]]
    is_library_local = (
        heap.vertices.kind[first] == Kind.FRAME and heap.vertices.author[first] != Author.USER
    )
    flags = heap.vertices.flags
    is_layer = flags[target] & (Flag.MODULE | Flag.PARAMETER)
    in_model = (flags[tree.target[edges[-4:-1]]] & Flag.MODULE).any()
    if (is_library_local and len(edges) <= 3) or (is_layer and in_model):
        return False
    is_recent = is_recent_in_allocations(heap.buffers.clock[grown.buffers], heap.moment.clock)
    return is_recent and not _was_gathered(grown)


def _was_gathered(grown: Grown) -> bool:
    """The pieces have since gone into one torch.cat or torch.stack, so they were a result."""
    buffers, sites = grown.heap.buffers, grown.heap.sites
    is_later = buffers.clock > buffers.clock[grown.buffers].max(initial=0)
    is_whole = is_later & (2 * buffers.size > grown.series[-1].bytes) & (buffers.site >= 0)
    return any(sites.op(site) in JOINING_OPS for site in buffers.site[is_whole].tolist())


def _was_one_pass(grown: Grown) -> bool:
    """No backward ran while the graph grew, and one has run through it since."""
    first, *_, previous, _ = grown.growth.ledgers
    sites = grown.heap.nodes.site[grown.nodes]
    ran = grown.heap.site_rows.backpropagated[sites[sites >= 0]].max(initial=0)
    return bool(previous.last_backward <= first.clock and ran > previous.clock)


def is_recent_in_allocations(clocks: Array, now: int) -> bool:
    """Whether the newest of these is no further back than their usual spacing allows."""
    clocks = clocks[clocks > 0]
    if not len(clocks):
        return True
    spacing = np.diff(np.sort(clocks)).max(initial=0) if len(clocks) > 1 else now // 8
    return bool(now - clocks.max() <= max(32, 2 * spacing, (clocks.max() - clocks.min()) // 20))
