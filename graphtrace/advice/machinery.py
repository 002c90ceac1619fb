"""Advice for what Python, IPython and torch keep on a program's behalf."""

import re

from graphtrace.advice.case import SAME, Advice, Case
from graphtrace.model.paths import Hop, Link


def notebook_results(case: Case) -> Advice | None:
    is_result = re.fullmatch(r"Out|_oh|_{1,3}|_\d+|_\*|user_ns_hidden", case.reference.name)
    if not case.in_ipython or not (is_result or case.reference.passes("displayhook")):
        return None
    return Advice(
        "IPython keeps the result of every cell, in Out, _ and hidden copies of them.",
        "run `%reset -f out`, and for the copies that it misses, "
        "`get_ipython().user_ns_hidden.update(_=0, __=0, ___=0)`.",
        SAME,
    )


def last_error(case: Case) -> Advice | None:
    if not case.reference.passes("last_traceback", "last_value", "last_exc", "InteractiveTB"):
        return None
    return Advice(
        "The interpreter keeps the last error's traceback, and every local of its frames.",
        "run `1/0`, so that an error with no locals takes its place, then `import "
        "gc; gc.collect()`.",
        SAME,
    )


def stored_exception(case: Case) -> Advice | None:
    if Hop(Link.ATTRIBUTE, "tb_frame") not in case.hops:
        return None
    return Advice(
        f"{case.name} keeps exceptions, and each traceback keeps every local of the failed calls.",
        "store the message, or traceback.format_exc(), in place of the exception.",
        SAME,
        case.store.statement.replace(f"({value})", f"(repr({value}))")
        if case.store and case.store.how == "add" and (value := case.store.value).isidentifier()
        else None,
    )


def suspended_generator(case: Case) -> Advice | None:
    if not case.piles_up or not {"generator", "coroutine", "async_generator"} & case.types:
        return None
    return Advice(
        f"{case.name} keeps unfinished generators, and each keeps its locals.",
        "close() each one, or remove it, when you are done with it.",
        SAME,
    )


def function_cache(case: Case) -> Advice | None:
    if not case.is_leak or case.reference.owner_type != "_lru_cache_wrapper":
        return None
    return Advice(
        f"The cache of {case.name} keeps its arguments and results. On a method, "
        "that includes self.",
        "cache on the instance, give lru_cache a small maxsize, or call "
        f"{case.reference.container}.cache_clear().",
        SAME,
    )


def hooks_pile_up(case: Case) -> Advice | None:
    if not case.piles_up or not case.reference.is_hooks:
        return None
    return Advice(
        f"Hooks are added to {case.name} and never removed, and each keeps what it refers to.",
        "register the hook once, or keep its handle and call handle.remove() after the step.",
        "This changes gradients if the older hooks, which all still run, alter them.",
    )


def optimizer_grows(case: Case) -> Advice | None:
    if (
        not case.piles_up
        or not case.is_in_optimizer
        or not case.reference.passes("param_groups", "state")
    ):
        return None
    return Advice(
        "The optimizer keeps every parameter that it was ever given, and its state.",
        "make a new optimizer for short-lived parameters.",
        SAME,
    )


def collective_handles(case: Case) -> Advice | None:
    if not case.piles_up or "Work" not in case.types:
        return None
    return Advice(
        f"{case.name} keeps handles of collectives, and each keeps its tensors even after wait().",
        f"drop each handle once you have waited for it, with {case.reference.container}.clear().",
        SAME,
    )


RULES = (
    collective_handles,
    notebook_results,
    last_error,
    stored_exception,
    suspended_generator,
    function_cache,
    hooks_pile_up,
    optimizer_grows,
)
