"""Explains an out-of-memory error: its cause, and what to change by how much."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from graphtrace.advice import libraries
from graphtrace.advice.libraries.trouble import Trouble
from graphtrace.explain import breakdown
from graphtrace.explain.diagnosis import Diagnosis
from graphtrace.growth.judge import judge
from graphtrace.growth.track import Track
from graphtrace.model.evidence import Fate
from graphtrace.model.messages import Facts
from graphtrace.model.paths import Path
from graphtrace.model.peak import Category
from graphtrace.model.places import Place
from graphtrace.model.report import Card, Deletion, OutOfMemory, ShapeChange, Shortage
from graphtrace.model.verdict import Reason, Status
from graphtrace.peak.breakdown import named_buffers, parts_of, usages_in
from graphtrace.remedies import at_failure
from graphtrace.shortage.scene import Scene, Shapes, input_shapes
from graphtrace.snapshots.peaks import spot_of
from graphtrace.snapshots.sites import builds_module
from graphtrace.source.edits import statements_for

BLAMED_SHARE, DEAD_SHARE = 0.25, 0.1
# The allocator's rounding takes some room, so what needs more than this share has not fitted.
USABLE_SHARE, ROOMY_SHARE = 0.9, 0.8
MOST_LINES, MOST_TENSORS = 10, 6
LASTING = (Category.PARAMETERS, Category.GRADIENTS, Category.OPTIMIZER_STATE)
STATE_FOR_EACH_GRADIENT = {"adam.py": 2, "nadam.py": 2, "radam.py": 2, "adamax.py": 2}


@dataclass
class Past:
    """What earlier captures showed."""

    tracks: list[Track] = field(default_factory=list)
    shapes: Shapes = field(default_factory=dict)


def explain(diagnosis: Diagnosis, facts: Facts, past: Past) -> OutOfMemory:
    return _Inquiry(diagnosis, facts, past).explain()


class _Inquiry:
    def __init__(self, diagnosis: Diagnosis, facts: Facts, past: Past) -> None:
        assert facts.failure
        self.failure, self.past, heap = facts.failure, past, diagnosis.heap
        self.scene = scene = Scene(diagnosis, facts.failure)
        device = self.failure.device
        self.segments = [each for each in facts.segments if each.device == device]
        self.card = card = _card(facts)
        live = int(heap.buffers.size[scene.on_device].sum())
        lines = breakdown.by_line(heap.sites, breakdown.site_sizes(heap), heap.sources)
        dead = scene.freed_by(scene.dead)
        self.dead_bytes, usages = scene.bytes_of(dead), usages_in(diagnosis, device, dead)
        spot = spot_of(scene.stack, None, heap.sources)
        self.found = OutOfMemory(
            device,
            self.failure.size,
            live,
            card.cached + card.fragmented + card.graph_pools if card else 0,
            Shortage.STEP,
            Place(spot.file, spot.line, spot.code) if spot.file else None,
            [line for line in lines if line.device == device][:MOST_LINES],
            library=spot.library,
            step=self.failure.step,
            card=card,
            parts=parts_of(usages, heap.sites),
        )
        self.sizes = {part.category: part.bytes for part in self.found.parts}
        self.needed = (card.live if card else live) + self.failure.size
        self.lacking = max(self.needed - card.limit, 0) if card else 0
        self.growing = list[Path]()

    def explain(self) -> OutOfMemory:
        causes: list[tuple[Shortage, Callable[[], bool]]] = [
            (Shortage.OUTSIDE, self._is_outside),
            (Shortage.GROWTH, self._is_graph_pools),
            (Shortage.FRAGMENTATION, self._is_plainly_fragmented),
            (Shortage.LEAK, lambda: self._has_grown(Status.LEAK)),
            (Shortage.GROWTH, self._is_rebuilt),
            (Shortage.MODEL, self._is_the_model),
            (Shortage.GROWTH, lambda: self._has_grown(Status.GROWING)),
            (Shortage.LEFTOVER, self._is_left_over),
            (Shortage.FRAGMENTATION, self._is_fragmented),
            (Shortage.STEP, self._describe_step),
        ]
        found = self.found
        found.verdict = next(verdict for verdict, is_so in causes if is_so())
        found.lacking = self.lacking
        found.settings = libraries.settings_for(
            Trouble(found.verdict, self.scene.stack, self.growing)
        )
        return found

    def _would_make_room(self, size: int, least_share: float) -> bool:
        """With no card's figures, the whole request counts as lacking."""
        lacking = self.lacking if self.card else self.failure.size
        return size >= max(lacking, least_share * self.found.live, 1)

    def _is_outside(self) -> bool:
        card = self.card
        if not card or card.outside < BLAMED_SHARE * card.total:
            return False
        self.found.blamed_bytes = card.outside
        # Under a memory fraction, torch stops before the device is full.
        return self.needed <= USABLE_SHARE * card.total and card.free < self.failure.size + (
            64 << 20
        )

    def _is_graph_pools(self) -> bool:
        card = self.card
        if not card or card.graph_pools < BLAMED_SHARE * card.limit:
            return False
        self.found.paths, self.found.blamed_bytes = self.scene.cuda_graphs(), card.graph_pools
        return bool(self.found.paths)

    def _is_plainly_fragmented(self) -> bool:
        is_roomy = self.card and self.needed <= ROOMY_SHARE * self.card.limit
        return bool(is_roomy and not self._is_rebuilt() and self._is_fragmented())

    def _is_rebuilt(self) -> bool:
        """That fragments memory too, but its growth is the cause."""
        holding = self.scene.rebuilt(self.failure.size)
        held = self.scene.bytes_of(holding.vertices) if holding else 0
        if not holding or held < BLAMED_SHARE * self.found.live:
            return False
        self.growing = holding.shapes
        self.found.paths, self.found.blamed_bytes = holding.paths[:1], held
        return True

    def _is_fragmented(self) -> bool:
        card = self.card
        if not card or self.needed > USABLE_SHARE * card.limit:
            return False
        if card.fragmented < max(self.failure.size - (card.limit - card.live - card.fragmented), 1):
            return False
        self.found.paths = self.scene.pinning([e for e in self.segments if not e.in_pool])
        self.found.blamed_bytes = card.fragmented
        self.found.expandable_would_help = self.scene.fits_if_expandable(
            self.segments, card.limit, self.failure.size
        )
        return True

    def _has_grown(self, status: Status) -> bool:
        tracks = [
            each
            for each in self.past.tracks
            if each.is_present
            and each.device == self.failure.device
            and (why := judge(replace(each.evidence, fate=Fate.LAST_SEEN))).status == status
            and why not in (Reason.AWAITS_BACKWARD, Reason.GREW_ONCE)
        ]
        held = sum(each.finding.held_bytes for each in tracks)
        if not self._would_make_room(held, BLAMED_SHARE):
            return False
        self.growing = [shape for track in tracks for shape in track.shapes]
        self.found.paths, self.found.blamed_bytes = [e.finding.paths[0] for e in tracks], held
        return True

    def _is_the_model(self) -> bool:
        """What the optimizer has yet to make counts too."""
        weights, gradients, state = (self.sizes[each] for each in LASTING)
        inside = [f.file.rpartition("/")[2] for f in self.scene.stack if "/torch/optim/" in f.file]
        factor = max((STATE_FOR_EACH_GRADIENT.get(name, 0) for name in inside), default=0)
        lasting = weights + gradients + max(state, factor * gradients)
        limit = self.card.limit if self.card else self.needed
        if builds_module(self.scene.stack):
            lasting = self.needed - self.sizes[Category.LEFTOVERS]
        if lasting < (0.5 if inside else USABLE_SHARE) * limit:
            return False
        if self.dead_bytes >= max(self.lacking, BLAMED_SHARE * self.found.live):
            return False  # an earlier model, say
        self.found.blamed_bytes = lasting
        self.lacking = max(self.lacking, lasting - limit)
        return True

    def _is_left_over(self) -> bool:
        scene, sources = self.scene, self.scene.heap.sources
        if not self._would_make_room(self.dead_bytes, DEAD_SHARE):
            return False
        self.found.paths, self.found.blamed_bytes = (
            [each.path for each in scene.dead],
            self.dead_bytes,
        )
        for drop, _, _ in scene.dead:
            (line, is_after), (statement,) = drop.gap, statements_for([drop])
            code = sources.line(drop.file, line)
            self.found.deletions.append(Deletion(drop.file, line, code, is_after, statement))
        return True

    def _describe_step(self) -> bool:
        found, diagnosis = self.found, self.scene.diagnosis
        lasting = {row for row, role, _ in named_buffers(diagnosis) if role}
        found.paths, found.largest = [], self.scene.largest(lasting)[:MOST_TENSORS]
        found.blamed_bytes = self.needed - sum(self.sizes[each] for each in LASTING)
        found.remedies = at_failure.find(diagnosis, found, self.scene.stack)
        found.fit_command = self.scene.fit_command()
        # A sample's peak is from before it was taken, and the last may lie in the failing step.
        timeline = diagnosis.heap.moment.timeline
        ends = [b for a, b in zip(timeline, timeline[1:], strict=False) if b.step > a.step]
        if self.failure.step:
            found.earlier_peak = max((each.peak for each in ends or timeline[:1]), default=0)
        found.shape_changes = [
            ShapeChange(path, list(self.past.shapes[path]), list(shape))
            for path, shape in input_shapes(diagnosis).items()
            if self.past.shapes.get(path, shape) != shape
        ]
        return True


def _card(facts: Facts) -> Card | None:
    assert facts.failure
    room = facts.rooms.get(facts.failure.device)
    if not room or not room.total:
        return None
    segments = [each for each in facts.segments if each.device == facts.failure.device]
    pools = sum(each.size - each.allocated for each in segments if each.in_pool)
    split = sum(e.size - e.allocated for e in segments if e.allocated and not e.in_pool)
    return Card(
        total=room.total,
        limit=room.limit,
        live=room.allocated,
        cached=max(room.reserved - room.allocated - pools - split, 0),
        fragmented=split,
        graph_pools=pools,
        outside=max(room.total - room.free - room.reserved, 0),
        free=room.free,
    )
