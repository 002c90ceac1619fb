"""Advice for objects that own each other."""

from graphtrace.advice.case import HOOKS, SAME, Advice, Case, Cycle
from graphtrace.model.paths import GRAD, Hop, Link

GRAD_FN = Hop(Link.GRAD_FN)


def _this_cycle(case: Case) -> str:
    """With the variable that its object was made as, and the one that closed it."""
    made = f", whose object was made as `{case.maker.target}`" if case.maker else ""
    closed = f", which `{case.store.target}` closes" if case.store and not case.maker else ""
    return f"this cycle{made}{closed}"


def collectable_cycle(case: Case) -> Advice | None:
    if case.cycle == Cycle.FROZEN:
        return Advice(
            f"No name leads to {_this_cycle(case)}, and gc.collect() cannot free it: "
            "gc.freeze() hid it.",
            "call gc.freeze() once, before the loop, or break the cycle with a weakref.",
            SAME,
        )
    if case.cycle != Cycle.GARBAGE or (not case.gc_enabled and _is_context_cycle(case)):
        return None
    when = (
        "It is garbage that waits for the collector, which counts objects and not bytes"
        if case.gc_enabled
        else "Automatic collection is off"
    )
    where = f"`{case.reference.name}`" if case.reference.name else "the marked reference"
    return Advice(
        f"No name leads to {_this_cycle(case)}, and gc.collect() would free it. {when}.",
        f"call gc.collect() once you have dropped it, or break the cycle at {where}, with a "
        "weakref for example.",
        SAME,
    )


def _is_context_cycle(case: Case) -> bool:
    return GRAD_FN in case.hops and case.reference.owner_type.endswith("Backward")


def output_on_context(case: Case) -> Advice | None:
    if not case.cycle or not _is_context_cycle(case):
        return None
    frees = "would" if case.cycle == Cycle.GARBAGE else "cannot"
    return Advice(
        f"A custom Function keeps its own output in `ctx.{case.reference.name}`, so the output and "
        f"its node own each other. gc.collect() {frees} free them.",
        "pass the output to ctx.save_for_backward(), and read it from ctx.saved_tensors.",
        SAME,
    )


def create_graph(case: Case) -> Advice | None:
    if not {GRAD, GRAD_FN} <= case.hops:
        return None
    return Advice(
        "backward(create_graph=True) leaves a graph in `.grad`, which each later "
        "call extends. That "
        "graph leads back to its own leaf, so neither dropping the leaf nor gc.collect() frees it.",
        "use torch.autograd.grad(..., create_graph=True), or set `.grad` to None after each step.",
        "Gradients stay the same, but no longer add up from step to step.",
    )


def stuck_cycle(case: Case) -> Advice | None:
    if not case.cycle:
        return None
    name = case.reference.name
    if case.loop_has_saved_tensor:
        cause = "A pack hook returns its own argument, so a node that saves its output owns itself."
        fix = "pack tensor.detach()."
    elif HOOKS & case.hops:
        cause = f"A hook refers to `{name}`, which owns that hook through its node."
        fix = (
            f"let the hook use a detached copy of `{name}`, or remove the hook through its handle."
        )
    else:
        cause = f"No name leads to {_this_cycle(case)}."
        fix = f"set `{name}` to None when you are done."
    return Advice(
        f"{cause} gc.collect() cannot see the whole cycle, and never frees it.", fix, SAME
    )


RULES = (collectable_cycle, output_on_context, create_graph, stuck_cycle)
