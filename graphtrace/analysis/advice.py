"""The cause and the fix, in the user's own names. One small rule a cause; the first that fits wins."""

import ast
import re
from collections.abc import Callable
from dataclasses import dataclass

from graphtrace.analysis import entry_names
from graphtrace.analysis.kept_at import Reference
from graphtrace.snapshots.statements import Store

SAME = "Gradients stay the same."
UNLESS_BACKWARD = "Gradients stay the same, unless you call backward() through the stored values."
HOOKS = {".<hooks>", "._backward_hooks", ".<post-hooks>", ".<pre-hooks>"}


@dataclass
class Case:
    reference: Reference
    kind: str
    store: Store | None
    passes: set[str]  # the types and reference names on the chain, and around its loop
    piles: bool  # many items, not one
    holds_tensors: bool  # the references point straight at tensors
    chained: bool  # one graph that several passes have extended
    is_spent: bool  # backward has freed the activations, and left the nodes
    was_backpropagated: bool
    is_parameters: bool
    bound: int | None
    cycle: str | None  # "stuck", "frozen" or "garbage"
    gc_enabled: bool

    @property
    def name(self) -> str:
        return f"`{self.reference.container}`"

    def with_value(self, method: str) -> str | None:
        """The statement, with `method` called on the value that it stores."""
        store = self.store
        if not store or not store.value or not self.holds_tensors or "\n" in store.statement:
            return None
        if re.match(r"\(?[\w.]+,", store.statement) or ".extend(" in store.statement:
            return None
        call = ast.Call(ast.Attribute(ast.parse(store.value, mode="eval").body, method), [], [])
        before, found, after = store.statement.rpartition(store.value)
        return before + ast.unparse(call) + after if found else None


@dataclass
class Advice:
    cause: str
    fix: str = ""
    gradients: str = ""
    fixed_line: str | None = None


Rule = Callable[[Case], Advice | None]
RULES: list[Rule] = []


def rule(function: Rule) -> Rule:
    RULES.append(function)
    return function


def advise(case: Case) -> Advice:
    return next(advice for each in RULES if (advice := each(case)))


MECHANISMS = {
    entry_names.AUTOCAST: Advice(
        "Inside an autocast block, torch caches a low-precision copy of every leaf that requires "
        "grad, and the leaf with it, until the outermost block ends.",
        "enter autocast once a step, inside the loop, or pass cache_enabled=False.",
        SAME,
    ),
    entry_names.CUBLAS: Advice(
        "torch keeps one workspace for each thread and stream. It is no leak."
    ),
    entry_names.FAILED_BACKWARD: Advice(
        "A backward pass raised, and the part of its graph that had not run is still queued.",
        "the thread's next backward pass frees it: torch.ones((), requires_grad=True).backward().",
        SAME,
    ),
    entry_names.PROFILER: Advice(
        "Native code holds these tensors while a profiler with record_shapes=True is running, and "
        "such a profiler keeps the inputs of some ops.",
        "profile only a few steps, or pass record_shapes=False.",
        SAME,
    ),
    entry_names.STREAM: Advice(
        "These blocks were freed after record_stream(), and return once that stream catches up."
    ),
}


@rule
def torch_mechanism(case: Case) -> Advice | None:
    return MECHANISMS.get(case.reference.root)


@rule
def native_callback(case: Case) -> Advice | None:
    if not (found := re.match(r"<(?:method|function) (\S+) held by", case.reference.root)):
        return None
    return Advice(
        f"Native code holds `{found[1]}`, and with it all that it refers to. atexit.register(), "
        "signal handlers and C++ callbacks do this.",
        "unregister it when you are done, or register a function that does not refer to the object.",
        SAME,
    )


@rule
def native_code(case: Case) -> Advice | None:
    if entry_names.NATIVE not in case.reference.root:
        return None
    return Advice(
        "No Python name leads here: C or C++ code holds it, such as an extension or a running op.",
        "look at what the allocating line hands its result to.",
    )


@rule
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


@rule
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


@rule
def create_graph(case: Case) -> Advice | None:
    if ".grad" not in case.passes or ".grad_fn" not in case.passes:
        return None
    return Advice(
        "backward(create_graph=True) leaves a graph in `.grad`, which each later call extends. That "
        "graph leads back to its own leaf, so neither dropping the leaf nor gc.collect() frees it.",
        "use torch.autograd.grad(..., create_graph=True), or set `.grad` to None after each step.",
        "Gradients stay the same, but no longer add up from step to step.",
    )


@rule
def stuck_cycle(case: Case) -> Advice | None:
    if not case.cycle:
        return None
    name = case.reference.name
    if "saved" in case.passes:
        cause = "A pack hook returns the tensor that it was given, so a node that saves its output owns itself."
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


@rule
def notebook_history(case: Case) -> Advice | None:
    reference = case.reference
    if (
        re.fullmatch(r"Out|_oh|_{1,3}|_\d+|_\*", reference.name)
        or "displayhook" in reference.expression
    ):
        return Advice("IPython keeps the result of every cell.", "run %reset -f out", SAME)
    if re.search(
        r"last_(traceback|value|exc)|InteractiveTB|last_execution_result", reference.expression
    ):
        return Advice(
            "The interpreter keeps the last error's traceback, and every local of its frames.",
            "run import sys, traceback; traceback.clear_frames(sys.last_traceback)",
            SAME,
        )
    return None


@rule
def stored_exception(case: Case) -> Advice | None:
    if ".tb_frame" not in case.passes:
        return None
    return Advice(
        f"{case.name} keeps exceptions, and each traceback keeps every local of the failed calls.",
        "store the message, or traceback.format_exc(), in place of the exception.",
        SAME,
        case.store.statement.replace(f"({value})", f"(repr({value}))")
        if case.store and case.store.how == "add" and (value := case.store.value).isidentifier()
        else None,
    )


@rule
def suspended_generator(case: Case) -> Advice | None:
    if not case.piles or not {"generator", "coroutine", "async_generator"} & case.passes:
        return None
    return Advice(
        f"{case.name} keeps unfinished generators, and each keeps its locals.",
        "close() each one, or remove it, when you are done with it.",
        SAME,
    )


@rule
def function_cache(case: Case) -> Advice | None:
    if case.reference.owner_type != "_lru_cache_wrapper":
        return None
    return Advice(
        f"The cache of {case.name} keeps its arguments and results. On a method, that includes self.",
        "cache on the instance, give lru_cache a small maxsize, or call "
        f"{case.reference.container}.cache_clear().",
        SAME,
    )


@rule
def hooks_pile_up(case: Case) -> Advice | None:
    if not case.piles or not case.reference.name.endswith("_hooks"):
        return None
    return Advice(
        f"Hooks are added to {case.name} and never removed, and each keeps what it refers to.",
        "register the hook once, or keep its handle and call handle.remove() after the step.",
        "This changes gradients if the older hooks, which all still run, alter them.",
    )


@rule
def optimizer_grows(case: Case) -> Advice | None:
    if not case.piles or not re.search(r"param_groups|opt\w*\.state\b", case.reference.expression):
        return None
    return Advice(
        "The optimizer keeps every parameter that it was ever given, and its state.",
        "make a new optimizer for short-lived parameters.",
        SAME,
    )


@rule
def small_view(case: Case) -> Advice | None:
    if case.kind != "view":
        return None
    return Advice(
        f"{case.name} keeps slices, and a slice keeps the whole buffer that it was cut from. "
        "detach(), and cpu() of a CPU tensor, do not copy.",
        "store a clone() of the slice.",
        SAME,
        case.with_value("clone"),
    )


@rule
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
        cause = f"Each {case.name} is computed from the one before, so a row that is sliced out keeps its graph."
    else:
        return None
    return Advice(
        cause,
        "keep the rows in a collections.deque(maxlen=...) and torch.stack() them when you need them. "
        "If you need no gradients through older rows, detach() them instead.",
        "With the deque, gradients through the window stay the same; detach() cuts them.",
    )


@rule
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
        "detach() the value, or take its item().",
        f"Gradients stay the same, unless you call backward() through {case.name}.",
        case.with_value("detach"),
    )


@rule
def carried_state(case: Case) -> Advice | None:
    if case.kind != "graph" or case.piles or not case.chained:
        return None
    return Advice(
        f"{case.name} is carried from step to step with its graph, which reaches back to the first.",
        f"detach() {case.name} between steps, or run under torch.no_grad() if you never call backward().",
        "This changes gradients: they stop at the step's start (truncated backpropagation).",
    )


@rule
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


@rule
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


@rule
def parameters(case: Case) -> Advice | None:
    if not case.is_parameters or case.piles:
        return None
    return Advice(f"{case.name} holds parameters, and their gradients if they have any.")


@rule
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


@rule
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
