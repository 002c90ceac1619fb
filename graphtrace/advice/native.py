"""Advice for memory that torch or other native code holds."""

from graphtrace.advice.case import SAME, Advice, Case
from graphtrace.model.paths import Anchorage

NATIVE = (Anchorage.NATIVE, Anchorage.NATIVE_OBJECT, Anchorage.NATIVE_SHARE)

MECHANISMS = {
    Anchorage.AUTOCAST: Advice(
        "Inside an autocast block, torch caches a low-precision copy of every leaf that requires "
        "grad, and the leaf with it, until the outermost block ends.",
        "enter autocast once a step, inside the loop, or pass cache_enabled=False.",
        SAME,
    ),
    Anchorage.CUBLAS: Advice(
        "torch keeps one workspace for each thread and stream. It is no leak."
    ),
    Anchorage.FAILED_BACKWARD: Advice(
        "A backward pass raised, and the part of its graph that had not run is still queued.",
        "the thread's next backward pass frees it: torch.ones((), requires_grad=True).backward().",
        SAME,
    ),
    Anchorage.PROFILER: Advice(
        "Native code holds these tensors while a profiler with record_shapes=True is running, and "
        "such a profiler keeps the inputs of some ops.",
        "profile only a few steps, or pass record_shapes=False.",
        SAME,
    ),
    Anchorage.STREAM: Advice(
        "These blocks were freed after record_stream(), and return once that stream catches up."
    ),
}


def torch_mechanism(case: Case) -> Advice | None:
    return MECHANISMS.get(case.anchorage)


def native_callback(case: Case) -> Advice | None:
    if case.anchorage not in NATIVE or not case.is_leak or not {"method", "function"} & case.types:
        return None
    root = case.reference.path.root
    what = f"`{root.name}`" if root.type in ("method", "function") and root.name else "a callback"
    return Advice(
        f"Native code holds {what}, and with it all that it refers to. atexit.register(), "
        "signal handlers and C++ callbacks do this.",
        "unregister it when you are done, or register a function that does not "
        "refer to the object.",
        SAME,
    )


def native_code(case: Case) -> Advice | None:
    if case.anchorage not in NATIVE:
        return None
    return Advice(
        "No Python name leads here: C or C++ code holds it, such as an extension or a running op.",
        "look at what the allocating line hands its result to." if case.is_leak else "",
    )


RULES = (torch_mechanism, native_callback, native_code)
