"""Advice for the program's own variables. The last rule fits everything."""

import ast
import re

from graphtrace.advice.case import SAME, UNLESS_BACKWARD, Advice, Case


def small_view(case: Case) -> Advice | None:
    if case.kind != "view":
        return None
    return Advice(
        f"{case.name} keeps slices, and a slice keeps the whole buffer that it was cut from. "
        "detach(), and cpu() of a CPU tensor, do not copy.",
        "store a clone() of the slice"
        + (", or in NumPy a copy()." if "ndarray" in case.passes else "."),
        SAME,
        case.with_value("clone"),
    )


def sliding_window(case: Case) -> Advice | None:
    if case.kind != "graph" or case.piles or not case.chained:
        return None
    if "CopySlices" in case.passes:
        cause = (
            f"Writing into {case.name} adds to its graph, and overwriting a row removes nothing."
        )
    elif (
        case.store
        and case.store.reads_itself
        and re.search(r"(cat|stack|roll)\(", case.store.value)
    ):
        cause = f"Each {case.name} is computed from the last, so a row sliced out keeps its graph."
    else:
        return None
    return Advice(
        cause,
        "keep the rows in a collections.deque(maxlen=...) and torch.stack() them when you need "
        "them. If you need no gradients through older rows, detach() them instead.",
        "With the deque, gradients through the window stay the same; detach() cuts them.",
    )


def optimised_by_hand(case: Case) -> Advice | None:
    store = case.store
    if not (case.has_one_leaf and store and store.reads_itself and store.how == "assign"):
        return None
    if case.kind != "graph" or case.piles:
        return None
    return Advice(
        f"Each {case.name} is computed from the last with gradients on, so its graph reaches back "
        "to the first.",
        "make the new value a leaf again, with detach().requires_grad_().",
        f"Gradients with respect to the current {case.name} stay the same.",
        case.with_value("detach", "requires_grad_"),
    )


def running_total(case: Case) -> Advice | None:
    store = case.store
    if case.kind != "graph" or case.piles or not store or not case.chained:
        return None
    is_arithmetic = isinstance(ast.parse(store.value or "0", mode="eval").body, ast.BinOp)
    if store.how != "update" and not (store.reads_itself and is_arithmetic):
        return None
    left = "the nodes of every step's graph" if case.is_spent else "every step's graph"
    return Advice(
        f"{case.name} is updated from a tensor that requires grad, so it keeps {left}.",
        "detach() the value, or make the update under torch.no_grad().",
        f"Gradients stay the same, unless you call backward() through {case.name}.",
        case.with_value("detach"),
    )


def carried_state(case: Case) -> Advice | None:
    if case.kind != "graph" or case.piles or not case.chained:
        return None
    return Advice(
        f"{case.name} is carried from step to step with its graph, which reaches "
        "back to the first.",
        f"detach() {case.name} between steps, or run under torch.no_grad() if you never "
        "call backward().",
        "This changes gradients: they stop at the step's start (truncated backpropagation).",
    )


def graphs_pile_up(case: Case) -> Advice | None:
    if case.kind != "graph" or not case.piles:
        return None
    cause = f"{case.name} keeps tensors that require grad, and each keeps the graph that made it."
    if case.bound:
        cause += f" It stops growing at {case.bound:,} items."
    fix = "detach() them before you store them, or take the item() of a scalar."
    if case.is_spent:
        cause += " backward() freed the activations, but not the nodes."
    elif not case.was_backpropagated:
        fix += " If this is evaluation, run it under torch.no_grad()."
    return Advice(cause, fix, UNLESS_BACKWARD, case.with_value("detach"))


def one_graph(case: Case) -> Advice | None:
    if case.kind != "graph":
        return None
    return Advice(
        f"{case.name} keeps an autograd graph"
        + ("." if case.is_spent else ", and all that it saved for backward."),
        "delete or detach() it once you are done; with no backward() to come, use torch.no_grad().",
        UNLESS_BACKWARD,
        case.with_value("detach"),
    )


def parameters(case: Case) -> Advice | None:
    if not case.is_parameters or case.piles:
        return None
    return Advice(f"{case.name} holds parameters, and their gradients if they have any.")


def tensors_pile_up(case: Case) -> Advice | None:
    if not case.piles:
        return None
    if case.bound:
        return Advice(f"{case.name} keeps tensors, and stops growing at {case.bound:,} items.")
    return Advice(
        f"{case.name} keeps every item that it is given.",
        "remove items once they are used, bound it as collections.deque(maxlen=...) does, or store "
        "only the numbers that you need.",
        SAME,
    )


def linked_objects(case: Case) -> Advice | None:
    if not case.link:
        return None
    return Advice(
        f"{case.name} leads through `{case.link}` to the one before it, and so to them all.",
        f"copy what you need from the older ones, and set `{case.link}` to None.",
        SAME,
    )


def plain_reference(case: Case) -> Advice | None:
    grows = case.store and case.store.reads_itself
    return Advice(
        f"Each {case.name} keeps all of the one before."
        if grows
        else f"{case.name} refers to this memory.",
        "keep only the part that you still need."
        if grows
        else "delete it, or set it to None, once you are done.",
        SAME,
    )


RULES = (
    small_view,
    sliding_window,
    optimised_by_hand,
    running_total,
    carried_state,
    graphs_pile_up,
    one_graph,
    parameters,
    tensors_pile_up,
    linked_objects,
    plain_reference,
)
