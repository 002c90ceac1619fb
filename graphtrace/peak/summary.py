"""A replay's highest peak: where it is, what it is made of, and what would lower it."""

from dataclasses import dataclass

from graphtrace.explain.diagnosis import Diagnosis
from graphtrace.model.peak import Category, Change, Part, Saving, Spot, Stage, Tensors, peak_order
from graphtrace.peak.blocks import NEVER, Block
from graphtrace.peak.breakdown import Usage, is_gathered, named_buffers, parts_of
from graphtrace.peak.replay import Replay
from graphtrace.peak.savings import Planner, UnusedGraphs
from graphtrace.peak.tables import BlockTables
from graphtrace.peak.waste import Waste
from graphtrace.snapshots.peaks import is_loading, spot_at
from graphtrace.snapshots.schema import PHASES
from graphtrace.snapshots.sites import Sites
from graphtrace.source.edits import Drop
from graphtrace.source.program import Program
from graphtrace.source.sources import Sources


@dataclass(repr=False)
class PeakRecord:
    """docs/profile.md describes the fields."""

    device: str
    peak_bytes: int
    at: Spot
    step: int
    stage: Stage
    start_bytes: int
    end_bytes: int
    parts: list[Part]
    saved_bytes: int
    saved_bytes_left: int
    ran_backward: bool
    left_in: list[str]
    saved: list[Tensors]
    temporaries: list[Tensors]
    savings: list[Saving]
    waste: list[Saving]
    patch: str
    patched_peak_bytes: int


class Names:
    """Roles and holders from captures. A block that no capture saw takes those of its site."""

    def __init__(self) -> None:
        self.roles: dict[int, Category] = {}
        self.pins: dict[int, str] = {}

    def learn(self, replay: Replay, diagnosis: Diagnosis, is_near_peak: bool) -> None:
        addresses = diagnosis.heap.buffers.address.tolist()
        for row, role, pin in named_buffers(diagnosis):
            if block := replay.live.get(addresses[row]):
                if role == Category.OPTIMIZER_STATE:
                    block.shape = diagnosis.heap.shape_in(row)
                block.role = role or block.role
                block.pin = pin if is_near_peak else block.pin or pin
                if role and block.site >= 0:
                    self.roles[block.site], self.pins[block.site] = role, pin

    def fill_in(self, blocks: list[Block]) -> None:
        for block in blocks:
            # A gradient's site also makes gradients that are added to it and dropped.
            if (role := self.roles.get(block.site)) and not block.pin:
                block.role = block.role if role == Category.GRADIENTS else role
                block.pin = self.pins[block.site] if block.role else ""


def choose_device(replay: Replay, wanted: str | None) -> str:
    devices = {name: each for name, each in replay.devices.items() if each.window}

    def order(name: str) -> tuple[object, ...]:
        device = devices[name]
        is_busy = device.last and device.window and device.last.born > device.window.start
        return bool(is_busy), *peak_order(name, device.peak)

    name = {None: max(devices, key=order, default="cpu"), "cuda": "cuda:0"}.get(wanted, wanted)
    if devices and name not in devices:
        raise ValueError(f"there is no memory on {name}, only on {', '.join(sorted(devices))}")
    assert name
    replay.devices[name].window = replay.devices[name].window or replay.window
    return name


def explain_peak(
    replay: Replay,
    name: str,
    names: Names,
    sites: Sites,
    after: Diagnosis,
    program: Program,
    is_complete: bool,
) -> PeakRecord:
    """`is_complete` says that the log has every backward pass that the program makes."""
    device, blocks, sources = replay.devices[name], replay.blocks_of(name), Sources(program.texts)
    window, peak = device.window, max(device.peak, 0)
    assert window
    names.fill_in(blocks)
    for block in blocks:  # an optimizer's temporaries die in its step
        is_optimizers = block.site >= 0 and PHASES[sites.rows.phase[block.site]] == "optimizer"
        if is_optimizers and (block.step < window.step or block.died >= window.end):
            block.role = block.role or Category.OPTIMIZER_STATE
        elif block in window.saves and is_gathered(sites, block.site):
            block.role = Category.PARAMETERS
    tables = BlockTables(sites, sources, window, device.peak_at)
    usages = {b: _usage(b, tables, replay) for b in blocks if tables.is_at_peak(b)}
    saved = [block for block in blocks if not block.role and tables.save_of(block)]
    saves = {block: window.saves[block] for block in saved if block in window.saves}

    graphs = UnusedGraphs(sites, program, replay.needed, replay.ran_backward)
    planner = Planner(device.outlook.moments(), replay.needed, graphs if is_complete else None)
    plan = planner.plan(sources, program.folder)
    waste = Waste(tables, blocks, peak).find() if blocks else []
    if any(each.kind == Change.NO_GRAD for each in plan.savings):
        waste = [each for each in waste if each.kind != Change.UNUSED_GRAPH]

    site = device.peak_site
    stage = Stage.LOADING if site < 0 or is_loading(sites, site) else Stage.EVALUATION
    if any(s.at <= device.peak_at < s.released < NEVER for s in saves.values()) or (
        site >= 0 and (sites.rows.phase[site] or sites.rows.backpropagated[site])
    ):
        stage = Stage.TRAINING
    return PeakRecord(
        device=name,
        peak_bytes=peak,
        at=spot_at(sites, site, sources),
        step=window.step + (stage == Stage.TRAINING),
        stage=stage,
        start_bytes=sum(b.size for b in blocks if b.born <= window.start),
        end_bytes=sum(b.size for b in blocks if b.died == NEVER or b.died > window.end),
        parts=parts_of(usages.values(), sites),
        saved_bytes=sum(block.size for block in saves),
        saved_bytes_left=sum(
            block.size
            for block, save in saves.items()
            if min(block.died, save.released) >= window.end
        ),
        ran_backward=window.ran_backward,
        left_in=[
            each.paths[0]
            for each in after.holders[:8]
            if each.bytes and each.nodes and each.explanation.kind == "graph"
        ][:3],
        saved=tables.rows(saved),
        temporaries=tables.rows(
            block
            for block, usage in usages.items()
            if not (usage.role or usage.is_saved or usage.is_old)
        ),
        savings=plan.savings,
        waste=waste,
        patch=plan.patch,
        patched_peak_bytes=plan.peak_bytes,
    )


def _usage(block: Block, tables: BlockTables, replay: Replay) -> Usage:
    save, step = tables.save_of(block), tables.window.step
    dead = sorted({c.name for way in block.ways for c in way if isinstance(c, Drop)})
    return Usage(
        block.size,
        block.site,
        block.pin or " and ".join(f"{name} (dead)" for name in dead[:2]),
        block.role,
        # An op allocates its result a moment before its node saves it.
        is_saved=bool(save and tables.peak_at < save.released),
        is_old=block.step < step,
        is_repeated=block.node > 0 or replay.last_step_of_site.get(block.site, -1) > block.step,
        is_dead=bool(dead),
    )
