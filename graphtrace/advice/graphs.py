"""Advice for variables that keep autograd graphs."""

import ast

from graphtrace.advice.case import UNLESS_BACKWARD, Advice, Case
from graphtrace.model.verdict import Reason
from graphtrace.source.parsing import last_name

WINDOW_CALLS = {"cat", "concat", "stack", "roll"}


def graph_in_use(case: Case) -> Advice | None:
    is_one_pass = not case.piles and not case.chained and case.was_backpropagated
    is_fine = is_one_pass or case.reason in (Reason.ONE_PASS, Reason.AWAITS_BACKWARD)
    if case.kind != "graph" or case.is_leak or not is_fine:
        return None
    return Advice(f"{case.name} keeps the autograd graph of one pass.")


def buffer_filled_with_gradients_on(case: Case) -> Advice | None:
    if not case.is_chain or "CopySlices" not in case.types or case.has_run:
        return None
    return Advice(
        f"Writing into {case.name} with gradients on adds to its graph, and overwriting a row "
        "removes nothing. No backward pass has gone through it.",
        "compute what you write under torch.no_grad(), or detach() it.",
        f"Gradients stay the same, unless you call backward() through {case.name}.",
        case.with_value("detach"),
    )


def sliding_window(case: Case) -> Advice | None:
    if not case.is_chain:
        return None
    calls = {last_name(node.func) for node in ast.walk(case.value) if isinstance(node, ast.Call)}
    if "CopySlices" in case.types:
        cause = (
            f"Writing into {case.name} adds to its graph, and overwriting a row removes nothing."
        )
    elif case.store and case.store.reads_itself and calls & WINDOW_CALLS:
        if not any(isinstance(node, ast.Slice) for node in ast.walk(case.value)) and (
            "roll" not in calls
        ):
            return None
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
    if not case.is_chain or not store or case.feeds_backward:
        return None
    is_joined = isinstance(case.value, ast.Call) and last_name(case.value.func) in WINDOW_CALLS
    is_arithmetic = is_joined or isinstance(case.value, ast.BinOp)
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
    if not case.is_chain:
        return None
    cause = (
        f"{case.name} is carried from step to step with its graph, which reaches back to the first."
    )
    if not case.has_run:
        return Advice(
            f"{cause} No backward pass has gone through it.",
            f"run this loop under torch.no_grad(), or detach() {case.tensors} between steps.",
            f"Gradients stay the same, unless you call backward() through {case.name}.",
        )
    return Advice(
        cause,
        f"detach() {case.tensors} between steps, or start it afresh once backward() has run.",
        "This changes gradients: they stop at the step's start (truncated backpropagation).",
    )


def graphs_outlive_backward(case: Case) -> Advice | None:
    if case.kind != "graph" or not case.piles or not case.feeds_backward:
        return None
    return Advice(
        f"backward() runs through the tensors in {case.name}, so they need their graphs until "
        "then. Afterwards they stay, and so do their graphs' nodes.",
        f"clear it after each backward pass, with {case.reference.container}.clear().",
        "Gradients stay the same, if each loss uses only what was added since the last one.",
    )


def graphs_pile_up(case: Case) -> Advice | None:
    if case.kind != "graph" or not case.piles:
        return None
    cause = f"{case.name} keeps tensors that require grad, and each keeps the graph that made it."
    if case.bound:
        cause += f" It stops growing at {case.bound:,} items."
    methods = ["detach"]
    if case.holds_scalars_on_buffers:
        cause += " Each scalar also keeps the buffer that it was reduced in."
        methods = ["detach", "clone"] if case.needs_tensors else ["item"]
        fix = f"store the {'().'.join(methods)}() of each scalar."
    elif case.holds_tensors:
        fix = "detach() them before you store them, or take the item() of a scalar."
    else:
        fix = "detach() each tensor in what you store, or take the item() of a scalar."
    if case.has_run:
        cause += " backward() freed the activations, but not the nodes." * case.is_spent
    else:
        fix += " If this is evaluation, run it under torch.no_grad()."
    return Advice(cause, fix, UNLESS_BACKWARD, case.with_value(*methods))


def computed_with_gradients_on(case: Case) -> Advice | None:
    """detach() would come too late: the call that makes the value needs the memory."""
    if case.reason != Reason.GRAPHS_UNUSED or case.piles or not (store := case.store):
        return None
    if store.how != "assign" or store.reads_itself or not isinstance(case.value, ast.Call):
        return None
    return Advice(
        f"{case.name} keeps the graphs of many passes, and all that they saved for backward.",
        "compute it under torch.no_grad().",
        f"Gradients stay the same, unless you call backward() through {case.name}.",
        None if "\n" in store.statement else f"with torch.no_grad(): {store.statement}",
    )


def one_graph(case: Case) -> Advice | None:
    if case.kind != "graph":
        return None
    return Advice(
        f"{case.name} keeps an autograd graph"
        + ("." if case.is_spent else ", and all that it saved for backward."),
        "delete it once you are done; with no backward() to come, use torch.no_grad().",
        UNLESS_BACKWARD,
        None if case.has_run else case.with_value("detach"),
    )


RULES = (
    graph_in_use,
    buffer_filled_with_gradients_on,
    sliding_window,
    optimised_by_hand,
    running_total,
    computed_with_gradients_on,
    carried_state,
    graphs_outlive_backward,
    graphs_pile_up,
    one_graph,
)
