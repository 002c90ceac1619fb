"""The highest point that the tracer has seen, and the lines that a stack stands for."""

from graphtrace.model.authors import Author
from graphtrace.model.peak import Peak, Spot, Stage, peak_order
from graphtrace.model.places import Frame, Place
from graphtrace.snapshots.schema import PHASES
from graphtrace.snapshots.sites import Sites, own_frame
from graphtrace.snapshots.wire import Message
from graphtrace.source.sources import Sources

# They make or move data, and compute nothing from a model.
LOADING_OPS = {"empty", "empty_strided", "zeros", "ones", "full", "arange", "clone", "contiguous"}
LOADING_OPS |= {"rand", "randn", "randint", "randperm", "to", "_to_copy", "stack", "cat", "index"}
LOADING_OPS |= {"tensor", "lift_fresh", "index_select", "_pin_memory", ""}


def is_loading(sites: Sites, site: int) -> bool:
    op = (sites.op(site) or "").removeprefix("aten::").removesuffix("_like")
    return op in LOADING_OPS and not sites.module(site) and not sites.rows.phase[site]


def spot_of(stack: tuple[Frame, ...], module: str | None, sources: Sources) -> Spot:
    own = own_frame(stack)
    if not own:
        return Spot("", 0, "", module)
    inner = next((f for f in stack[: stack.index(own)] if f.author == Author.LIBRARY), None)
    library = inner and Place(inner.file, inner.line, sources.line(inner.file, inner.line))
    return Spot(own.file, own.line, sources.line(own.file, own.line), module, library)


def spot_at(sites: Sites, site: int, sources: Sources) -> Spot:
    module = sites.module(site) if site >= 0 else None
    return spot_of(sites.origin_stack(site), module, sources)


def read_peak(message: Message, sites: Sites, sources: Sources) -> Peak | None:
    columns, found = message.table("peaks"), []
    names = ("site", "step", "bytes", "reserved", "was_backpropagated")
    for site, step, size, reserved, is_training in zip(
        *(columns[name].tolist() for name in names), strict=True
    ):
        stage = Stage.LOADING if is_loading(sites, site) else Stage.EVALUATION
        if is_training or PHASES[sites.rows.phase[site]] != "forward":
            stage, step = Stage.TRAINING, step + 1
        found.append(
            Peak(
                **vars(spot_at(sites, site, sources)),
                device=sites.strings[sites.rows.device[site]],
                bytes=size,
                reserved=max(reserved, size),
                step=step,
                stage=stage,
            )
        )
    return max(found, key=lambda each: peak_order(each.device, each.bytes), default=None)
