"""Advice for objects that own each other."""

from graphtrace.advice.case import HOOKS, SAME, Advice, Case


def collectable_cycle(case: Case) -> Advice | None:
    if case.cycle == "frozen":
        return Advice(
            "No name leads to this cycle, and gc.collect() cannot free it: gc.freeze() hid it.",
            "call gc.freeze() once, before the loop, or break the cycle with a weakref.",
            SAME,
        )
    if case.cycle != "garbage" or (not case.gc_enabled and _is_context_cycle(case)):
        return None
    when = "It waits for the next collection" if case.gc_enabled else "Automatic collection is off"
    return Advice(
        f"No name leads to this cycle, and gc.collect() would free it. {when}.",
        f"break the cycle at `{case.reference.name or 'the marked reference'}`, with a weakref for "
        "example, or call gc.collect() now and then.",
        SAME,
    )


def _is_context_cycle(case: Case) -> bool:
    return ".grad_fn" in case.passes and case.reference.owner_type.endswith("Backward")


def output_on_context(case: Case) -> Advice | None:
    if not case.cycle or not _is_context_cycle(case):
        return None
    frees = "would" if case.cycle == "garbage" else "cannot"
    return Advice(
        f"A custom Function keeps its own output in `ctx.{case.reference.name}`, so the output and "
        f"its node own each other. gc.collect() {frees} free them.",
        "pass the output to ctx.save_for_backward(), and read it from ctx.saved_tensors.",
        SAME,
    )


def create_graph(case: Case) -> Advice | None:
    if ".grad" not in case.passes or ".grad_fn" not in case.passes:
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
    if "saved" in case.passes:
        cause = "A pack hook returns its own argument, so a node that saves its output owns itself."
        fix = "pack tensor.detach()."
    elif HOOKS & case.passes:
        cause = f"A hook refers to `{name}`, which owns that hook through its node."
        fix = (
            f"let the hook use a detached copy of `{name}`, or remove the hook through its handle."
        )
    else:
        cause, fix = "These objects own each other.", f"set `{name}` to None when you are done."
    return Advice(
        f"{cause} gc.collect() cannot see the whole cycle, and never frees it.", fix, SAME
    )


RULES = (collectable_cycle, output_on_context, create_graph, stuck_cycle)
