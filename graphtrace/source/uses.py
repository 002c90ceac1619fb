"""What a source file does with a container, other than add to it."""

import ast
from collections.abc import Iterator
from dataclasses import dataclass
from enum import StrEnum

from graphtrace.source import parsing
from graphtrace.source.parsing import last_name, own_nodes
from graphtrace.source.statements import ADDING_METHODS

TORCH_JOINS = {"cat", "concat", "concatenate", "stack", "vstack", "hstack", "pad_sequence"}
CONSUMERS = TORCH_JOINS | {"array", "asarray", "tensor", "as_tensor", "column_stack", "dstack"}
CONSUMERS |= {"save", "savez", "savez_compressed", "save_file", "dump", "dumps", "DataFrame"}
CONSUMERS |= {"sum", "mean", "median", "std", "max", "min", "zip", "enumerate", "map", "sorted"}
CONSUMERS |= {"DataLoader", "TensorDataset", "make_grid", "save_image", "plot", "mimsave"}
SAMPLERS = {"sample", "choice", "choices"}
REMOVERS = {"pop", "popleft", "popitem", "clear", "remove"}
MEASURES = {"len", "print", "getsizeof", "type", "id", "isinstance", "bool", "ref"}
METADATA = {"numel", "nelement", "nbytes", "element_size", "shape", "size", "untyped_storage"}
CUTS_GRAPH = {"item", "detach", "tolist", "float", "len", "numpy"}
Comprehension = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp


class Way(StrEnum):
    WHOLE = "whole"  # joined, saved, iterated over or returned
    PASSED = "passed"  # to a function that may do anything with it, after every loop that adds
    SAMPLED = "sampled"
    INDEXED = "indexed"
    LOOKED_UP = "looked up"
    EMPTIED = "emptied"
    DELETED = "deleted"  # by `del`, whole or in part
    BOUNDED = "bounded"  # its length decides whether to add or to remove
    RECENT = "recent"  # a slice, or a fixed position


@dataclass
class Use:
    way: Way
    subscripts: list[str]  # the constant keys after the name
    scope: str  # as in Store
    function: str
    in_scope: str  # the function that it is in, spelled as `scope` is
    needs_tensors: bool  # its items go into a function that takes no numbers
    feeds_backward: bool


def find_uses(tree: ast.Module, name: str) -> list[Use]:
    found = []
    for node, ancestors in parsing.with_ancestors(tree):
        if last_name(node) != name or not isinstance(node, ast.Name | ast.Attribute):
            continue
        scopes, around = parsing.scopes_among(ancestors), list(ancestors)
        body = scopes[-1] if scopes else tree
        whole, subscripts = _with_keys(node, around)
        if way := _way(whole, around, body, name):
            found.append(
                Use(
                    way,
                    subscripts,
                    parsing.binding(name, scopes)[0] if isinstance(node, ast.Name) else ".",
                    parsing.function_name(scopes),
                    parsing.scope_of(scopes),
                    any(_called(each) in TORCH_JOINS for each in around),
                    _feeds_backward(body, name),
                )
            )
    return found


def _with_keys(node: ast.expr, around: list[ast.AST]) -> tuple[ast.expr, list[str]]:
    """Takes in `['key']` and `.values()`, and pops them from `around`."""
    keys = []
    while True:
        match around[-2:]:
            case [_, ast.Subscript(inner, ast.Constant(str(key))) as outer] if inner is node:
                keys.append(repr(key))
                node = outer
                del around[-1]
            case [ast.Call() as outer, ast.Attribute(inner, "values" | "items")] if inner is node:
                node = outer
                del around[-2:]
            case _:
                return node, keys


def _called(node: ast.AST) -> str | None:
    return last_name(node.func) if isinstance(node, ast.Call) else None


def _way(node: ast.expr, around: list[ast.AST], body: ast.AST, name: str) -> Way | None:
    parent = around[-1]
    if any(isinstance(getattr(each, "ctx", None), ast.Del) for each in (node, parent)):
        return None if getattr(parent, "slice", None) is node else Way.DELETED
    if isinstance(getattr(node, "ctx", None), ast.Store):
        is_in_loop = any(isinstance(each, ast.For | ast.While) for each in around)
        is_first = not is_in_loop and getattr(body, "name", "__init__") == "__init__"
        is_fresh = isinstance(getattr(parent, "value", None), ast.List | ast.Dict)
        is_again = not is_first if isinstance(node, ast.Attribute) else is_in_loop
        return Way.EMPTIED if is_fresh and is_again else None
    match parent:
        case ast.Attribute(_, "get" | "setdefault"):
            return Way.LOOKED_UP
        case ast.Attribute(_, method) if method in REMOVERS:
            return Way.EMPTIED
        case ast.Attribute(_, method):
            is_idle = method in ADDING_METHODS or method in METADATA
            return None if is_idle else _after_its_loops(node, body, name)
        case ast.Compare(_, [ast.In() | ast.NotIn()]):
            return Way.LOOKED_UP
        case ast.Subscript(inner, key, ast.Load()) if inner is node:
            is_fixed = isinstance(key, ast.Slice | ast.Constant | ast.UnaryOp)
            return Way.RECENT if is_fixed else Way.INDEXED
        case ast.comprehension():
            return Way.WHOLE if _reads_values(around[-2]) else None
        case ast.For():
            return Way.WHOLE
        case ast.Call() if _called(parent) == "len":
            return Way.BOUNDED if _guards_its_size(around, name) else None
    while isinstance(around[-1], ast.Tuple | ast.List | ast.Dict | ast.Starred | ast.keyword):
        around = around[:-1]
    if isinstance(around[-1], ast.Return | ast.Yield):
        return Way.WHOLE
    called = _called(around[-1])
    if called in SAMPLERS:
        return Way.SAMPLED
    if called in CONSUMERS and not _assigns_to(around, name):
        return Way.WHOLE
    return None if called is None or called in MEASURES else _after_its_loops(node, body, name)


def _assigns_to(around: list[ast.AST], name: str) -> bool:
    """As `seen = cat([seen, x])` does, which is a way of adding."""
    return any(
        isinstance(each, ast.Assign) and any(last_name(target) == name for target in each.targets)
        for each in around
    ) and any(isinstance(each, ast.List | ast.Tuple) for each in around)


def _reads_values(comprehension: ast.AST) -> bool:
    """Not `sum(x.numel() for x in kept)`, which only measures."""
    names = {last_name(each) for each in ast.walk(comprehension)}
    return not names & (METADATA | {"len"})


def _changes(node: ast.AST, name: str) -> bool:
    match node:
        case ast.Call(ast.Attribute(owner, method)) if method in ADDING_METHODS | REMOVERS:
            return any(last_name(each) == name for each in ast.walk(owner))
        case ast.Subscript(owner, _, ast.Store() | ast.Del()):
            return last_name(owner) == name
    return last_name(node) == name and isinstance(getattr(node, "ctx", None), ast.Store)


def _guards_its_size(around: list[ast.AST], name: str) -> bool:
    for outer, inner in zip(around, around[1:], strict=False):
        if isinstance(outer, ast.If | ast.While) and inner is outer.test:
            compares = around[-2] if isinstance(around[-2], ast.Compare) else None
            has_limit = compares and not any(
                isinstance(each, ast.Constant) and each.value in (0, 1)
                for each in compares.comparators
            )
            return bool(has_limit) and any(_changes(each, name) for each in own_nodes(outer))
    return False


def _after_its_loops(node: ast.expr, body: ast.AST, name: str) -> Way | None:
    ends = [
        loop.end_lineno or loop.lineno
        for loop in own_nodes(body)
        if isinstance(loop, ast.For | ast.While)
        and any(_changes(each, name) for each in own_nodes(loop))
    ]
    return Way.PASSED if ends and node.lineno > max(ends) else None


def _carried(node: ast.AST) -> Iterator[str]:
    """The names whose graphs an expression's value can have."""
    pending = [node]
    for each in pending:
        if _called(each) not in CUTS_GRAPH:
            yield from filter(None, [last_name(each)])
            pending += ast.iter_child_nodes(each)


def _flows(node: ast.AST) -> tuple[list[ast.expr], ast.AST | None]:
    match node:
        case ast.Assign(targets, value):
            return targets, value
        case ast.AugAssign(target, _, value) | ast.For(target, value):
            return [target], value
        case ast.Call(ast.Attribute(owner, method), [*_, value]) if method in ADDING_METHODS:
            return [owner], value
    return [], None


def _feeds_backward(body: ast.AST, name: str) -> bool:
    """Whether a value computed from the container is backpropagated, or returned to be."""
    nodes, reached, count = list(own_nodes(body)), {name}, 0
    while count < len(reached):
        count = len(reached)
        for targets, value in map(_flows, nodes):
            if value and reached.intersection(_carried(value)):
                parts = (part for each in targets for part in getattr(each, "elts", [each]))
                reached.update(filter(None, map(last_name, parts)))
    sinks = [each for each in nodes if _called(each) in ("backward", "grad", "manual_backward")]
    sinks = sinks or [each for each in nodes if isinstance(each, ast.Return)]
    return any(reached.intersection(_carried(each)) for each in sinks)
