"""Gathers the evidence on one holder, from a capture and the ledgers before it."""

from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise

import numpy as np

from graphtrace.advice.case import Cycle
from graphtrace.explain.diagnosis import finding_of
from graphtrace.explain.subject import HeapFacts, Subject
from graphtrace.growth import births
from graphtrace.growth.judge import FEWEST_PASSES_IF_LARGE, FEWEST_PASSES_WITHOUT_STEPS
from graphtrace.growth.usage import Usage
from graphtrace.heap import graph
from graphtrace.heap.holdings import Holding
from graphtrace.heap.ledger import Growth
from graphtrace.model.evidence import Births, Data, Evidence, Fate, Graphs, Keeper, Reading, Setting
from graphtrace.model.finding import FindingRecord
from graphtrace.model.paths import Anchorage, Hop, Link
from graphtrace.model.verdict import Reason
from graphtrace.snapshots.heap import NODE_WEIGHT
from graphtrace.snapshots.schema import PHASES, Array, Flag
from graphtrace.snapshots.sites import builds_module

JOINING_OPS = {f"aten::{op}" for op in ("cat", "concat", "concatenate", "vstack", "hstack")}
SELF, TEMPORARY = Hop(Link.ATTRIBUTE, "self"), Hop(Link.INNER, "temporary")


@dataclass(frozen=True)
class Look:
    """The circumstances of one capture."""

    setting: Setting
    is_last: bool = False  # the job, or one of its functions, is ending
    oldest_run: int = 0  # the oldest node that backward has run since the capture before
    inherited_clock: int = 0  # what came before this belongs to the parent process
    device_bytes: dict[str, int] = field(default_factory=dict)


class Suspect:
    def __init__(self, facts: HeapFacts, holding: Holding, growth: Growth, look: Look) -> None:
        self.heap, self.look = facts.heap, look
        seen = [
            (ledger, amount)
            for ledger, amount in zip(growth.ledgers, growth.series(holding.shapes), strict=True)
            if amount.items or ledger is growth.ledgers[-1]
        ]
        self.clocks = [ledger.clock for ledger, _ in seen]
        self.readings = tuple(Reading(ledger.time, ledger.step, *amount) for ledger, amount in seen)
        self._time_before = growth.ledgers[-2].time if len(growth.ledgers) > 1 else None
        first, now = self.readings[0], self.readings[-1]
        gained = now.bytes - first.bytes, now.nodes - first.nodes
        self.subject = Subject(facts, holding, gained[0] < NODE_WEIGHT // 8 * gained[1])
        # A comparison asks only about what came after the earlier snapshot, unless that adds to a
        # pile which was already there.
        is_compared = look.setting == Setting.COMPARED
        adds_to_pile = is_compared and (gained[1] > 0 or now.items - first.items >= 2)
        since = growth.ledgers[0].clock if is_compared and not adds_to_pile else 0
        self._since = max(since, look.inherited_clock)
        self._items_added = now.items if adds_to_pile else now.items - first.items

    @cached_property
    def _node_rows(self) -> Array:
        return births.traced_nodes(self.subject, self._since)

    @cached_property
    def _nodes(self) -> births.Made:
        return births.made_nodes(self.subject, self._node_rows)

    @cached_property
    def _buffers(self) -> births.Made:
        return births.made_buffers(self.subject, self._since)

    @property
    def _made(self) -> births.Made:
        """Whichever tells more. Only the newest nodes have tags."""
        is_nodes = self.subject.kind == "graph" and (
            self.subject.is_spent or not len(self._buffers)
        )
        return self._nodes if is_nodes or not len(self._buffers) else self._buffers

    @cached_property
    def sites(self) -> frozenset[int]:
        """They stand for its cause in every capture, whichever name holds it then."""
        return frozenset(self.heap.site_rows.serial[self._made.main_sites].tolist()) - {0}

    @property
    def oldest_clock(self) -> int | None:
        """Unknown where any of it has no tag."""
        made = self._made
        whole = len(self.subject.op_rows if made is self._nodes else self.subject.buffers)
        return int(made.clock.min()) if len(made) and 8 * len(made) >= 7 * whole else None

    @property
    def middle_node(self) -> int:
        keys = self.heap.nodes.key[self.subject.op_rows]
        return int(np.sort(keys)[len(keys) // 2]) if len(keys) else 0

    def is_worth_a_look(self) -> bool:
        """Most holders are of one pass, which is much cheaper to tell than the rest."""
        first, now = self.readings[0], self.readings[-1]
        count = max(len(self.subject.buffers), len(self.subject.op_rows))
        if self.look.setting == Setting.COMPARED:
            clocks = self.heap.buffers.clock[self.heap.row[self.subject.buffers]]
            return now.cost > first.cost or not ((clocks > 0) & (clocks <= self._since)).all()
        return count >= FEWEST_PASSES_IF_LARGE or now.cost > first.cost

    def evidence(self, has_dropped_items: bool) -> Evidence:
        subject, graphs, data = self.subject, self._graphs(), self._data()
        passes = max(each.births.passes if each else 0 for each in (graphs, data))
        if passes < FEWEST_PASSES_IF_LARGE:
            return Evidence(self.readings, graphs, data, self._keeper(), setting=self.look.setting)
        store, devices = subject.kept and subject.kept.store, self.look.device_bytes
        return Evidence(
            self.readings,
            graphs,
            data,
            keeper=self._keeper(),
            fate=Fate.LAST_SEEN if self.look.is_last else Fate.ALIVE,
            setting=self.look.setting,
            bound=subject.bound,
            is_bounded_in_source=self._usage.is_bounded,
            is_added_to_in_source=bool(store) or subject.cycle is not None,
            has_dropped_items=has_dropped_items and not self._is_rebuilt,
            device_bytes=devices.get(self.device),
        )

    @cached_property
    def device(self) -> str:
        sizes = self.heap.bytes_by_device(self.heap.row[self.subject.buffers])
        return "cpu" if self.subject.is_spent else max(sizes, key=sizes.__getitem__, default="cpu")

    @cached_property
    def _usage(self) -> Usage:
        return Usage(self.subject.kept, self.subject.uses)

    def _keeper(self) -> Keeper:
        subject, tree = self.subject, self.subject.tree
        if subject.holding.identity.root.anchorage in (Anchorage.CUBLAS, Anchorage.STREAM):
            return Keeper.SCRATCH
        if subject.cycle:
            is_collected = subject.cycle == Cycle.GARBAGE and self.heap.moment.gc_enabled
            return Keeper.GARBAGE if is_collected else Keeper.UNREACHABLE
        # A list that a comprehension is building has no name yet.
        is_temporary = subject.holding.identity.hops[:1] == (TEMPORARY,)
        if subject.is_library_local or is_temporary:
            return Keeper.LIBRARY_CALL
        if subject.frame is None or not subject.reference.is_variable:
            return Keeper.PROGRAM
        edges = tree.out_edges(np.array([subject.frame]))
        to_modules = edges[self.heap.vertices.flags[tree.target[edges]] & Flag.MODULE != 0]
        is_method = SELF in map(subject.paths.hop, to_modules.tolist())
        return Keeper.FORWARD_PASS if is_method else Keeper.PROGRAM

    def _births(self, made: births.Made) -> Births:
        items = (
            len(self.subject.holding.edges) if self.subject.piles or self.subject.cycle else None
        )
        return made.births(self.heap.moment, items)

    def _graphs(self) -> Graphs | None:
        subject, first, now = self.subject, self.readings[0], self.readings[-1]
        if not len(subject.op_rows):
            return None
        if len(self._nodes) and (subject.is_spent or len(self._nodes) == len(subject.op_rows)):
            made = self._nodes.births(self.heap.moment, None)
        elif len(self._buffers) or len(self._nodes):
            made = self._made.births(self.heap.moment, None)
        else:
            gained = self._items_added or FEWEST_PASSES_WITHOUT_STEPS * (now.nodes > first.nodes)
            made = births.births_from_readings(self.readings, gained)
        if made.passes < FEWEST_PASSES_IF_LARGE:
            return Graphs(made)
        return Graphs(
            made,
            backward_passes=len(graph.distinct(self.heap.nodes.backwards[self._node_rows])),
            has_run=subject.has_run,
            lines_have_run=subject.lines_have_run,
            is_recurrent=births.is_recurrent(subject),
        )

    @cached_property
    def _is_rebuilt(self) -> bool:
        """It is made anew, and larger, in each pass: by torch.cat, or by copying every item."""
        made, sites = self._buffers, self.heap.sites
        if self.subject.kind == "graph" or not len(made) or len(self.readings) < 2:
            return False
        is_one = not self.subject.piles or self.readings[-1].items <= self.readings[0].items
        store = self.subject.kept and self.subject.kept.store
        return (
            (is_one and sites.op(made.main_site) in JOINING_OPS or self._is_copied)
            and (not store or store.reads_itself or self._is_copied)
            and all(before.bytes <= now.bytes for before, now in pairwise(self.readings))
            and self.readings[0].bytes < self.readings[-1].bytes
            and bool(sites.rows.shrank[made.main_site] <= self.clocks[0])
            and (bool(store) or len(self.readings) > 2)
        )

    @property
    def _is_copied(self) -> bool:
        """As torchmetrics copies a metric's states in forward()."""
        gains = [now.items - before.items for before, now in pairwise(self.readings)]
        old = np.count_nonzero(self._buffers.clock <= self.clocks[-2])
        return len(gains) > 1 and min(gains) > 0 and 4 * int(old) < self.readings[-2].items

    @property
    def _is_being_set_up(self) -> bool:
        """A model's weights and an optimizer's state come layer by layer, as a loop's items do."""
        made, sites = self._buffers, self.heap.sites
        if not len(made) or np.ptp(made.step):
            return False
        if PHASES[sites.rows.phase[made.main_site]] == "optimizer":
            return self.subject.passes_through(Flag.OPTIMIZER)
        is_weights = builds_module(sites.stack(made.main_site))
        return is_weights and self.subject.passes_through(Flag.MODULE)

    def _data(self) -> Data | None:
        subject, made = self.subject, self._buffers
        if (subject.kind == "graph" and len(subject.op_rows)) or not len(subject.buffers):
            return None
        if self._is_being_set_up:
            return Data(Births(1))
        first, now = self.readings[0], self.readings[-1]
        if self._is_rebuilt:
            passes = (
                now.step - first.step if now.step > first.step else 8 * now.bytes // first.bytes
            )
            passes = (
                FEWEST_PASSES_WITHOUT_STEPS if now.step == first.step and passes > 16 else passes
            )
            times = births.births_from_readings(self.readings, passes)
            if self.look.setting == Setting.COMPARED and now.step == first.step:
                times = Births(1)
        elif len(made) and 2 * made.weight.sum() >= now.bytes - first.bytes:
            times = self._births(made)
        else:
            times = births.births_from_readings(self.readings, self._items_added)
        # Every hook runs in every pass, whether or not anyone still wants it to.
        if times.passes < FEWEST_PASSES_IF_LARGE or subject.reference.is_hooks:
            return Data(times)
        ranks, share_then = births.reads_of(subject)
        is_read = len(graph.distinct(ranks[share_then >= 1 / 8])) >= 2
        if self._is_rebuilt:
            was_used = self.heap.site_rows.used[made.main_site] >= self.clocks[0]
            is_read = bool(was_used) and not self._is_copied
        # No op sees what is read through NumPy, so there the source has the last word.
        is_unseen = not len(made) or subject.holds_arrays
        was_all_read = 8 * np.count_nonzero(share_then >= 1) >= 3 * len(subject.buffers)
        will_be_joined = self.look.setting == Setting.WATCHED and self._usage.joins(is_unseen)
        return Data(
            times,
            is_views=subject.kind == "view",
            is_read_again=is_read or self._usage.reads_again(is_unseen),
            is_joined=(is_read and bool(was_all_read)) or will_be_joined,
            may_be_used=subject.passes_through(Flag.RESETTABLE) or self._usage.may_be_used,
        )

    def finding(self, reason: Reason) -> FindingRecord:
        found = finding_of(self.subject, reason)
        now = self.readings[-1]
        smaller = [each for each in self.readings[:-1] if each.cost < now.cost]
        smaller = [each for each in smaller if 16 * each.cost <= 15 * now.cost] or smaller[:1]
        before = smaller[-1] if smaller else Reading(self._time_before or now.time, now.step, 0, 0)
        if self.look.setting == Setting.REPEATED:
            before = self.readings[0]
        if now.time > before.time:
            found.bytes_per_second = (now.bytes - before.bytes) / (now.time - before.time)
        steps = now.step - before.step
        # Captures of a watched job fall in the middle of steps, where tags are more exact.
        by_tags = self._made.per_step() if len(self._made) and not self._is_rebuilt else None
        if by_tags is not None and self.look.setting == Setting.WATCHED:
            found.bytes_per_step = self._buffers.per_step() or 0.0
            found.nodes_per_step = self._nodes.per_step() or 0.0
        elif steps > 0 and (self.look.setting != Setting.WATCHED or self._grows_with_steps()):
            found.bytes_per_step = (now.bytes - before.bytes) / steps
            found.nodes_per_step = (now.nodes - before.nodes) / steps
        if now.step and self.oldest_clock is not None and not self._is_rebuilt:
            found.began_at_step = int(self._made.step.min()) + 1
        return found

    def _grows_with_steps(self) -> bool:
        return self._is_rebuilt or not len(self._made)

    def cost_per_second(self, finding: FindingRecord) -> float:
        now = self.readings[-1]
        if self.subject.is_spent and len(self.readings) > 1:
            first = self.readings[0]
            return (now.cost - first.cost) / max(now.time - first.time, 1e-3)
        return (finding.bytes_per_second or 0) * now.cost / max(now.bytes, 1)
