"""Syntax trees, and the names and scopes in them."""

import ast
import re
import warnings
from collections.abc import Iterator

Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
Scopes = list[Function | ast.ClassDef]  # outermost first
_NOWHERE = "<source read by graphtrace>"


def parse(text: str) -> ast.Module:
    """An empty tree for what is not Python. Mutes only its own warnings, on any thread."""
    mute = ("ignore", None, Warning, re.compile(re.escape(_NOWHERE)), 0)
    filters: list[object] = warnings.filters  # type: ignore[assignment]
    filters.insert(0, mute)
    try:
        return ast.parse(text, _NOWHERE)
    except (SyntaxError, ValueError, RecursionError):
        return ast.Module([], [])
    finally:
        if mute in filters:
            filters.remove(mute)


def last_name(node: ast.AST) -> str | None:
    return node.attr if isinstance(node, ast.Attribute) else getattr(node, "id", None)


def function_name(scopes: Scopes) -> str:
    """As __qualname__ spells it."""
    return _qualified(scopes, ".<locals>").removesuffix(".<locals>") or "<module>"


def binding(name: str, scopes: Scopes) -> tuple[str, bool]:
    """The function that owns a variable, as in "main()", and whether it is a parameter there."""
    for depth in range(len(scopes), 0, -1):
        function = scopes[depth - 1]
        if not isinstance(function, Function):
            continue
        nodes = list(own_nodes(function))
        if any(isinstance(n, ast.Global) and name in n.names for n in nodes):
            break
        if any(isinstance(n, ast.Nonlocal) and name in n.names for n in nodes):
            continue
        is_parameter = any(isinstance(n, ast.arg) and n.arg == name for n in nodes)
        if is_parameter or any(
            isinstance(n, ast.Name) and n.id == name and isinstance(n.ctx, ast.Store) for n in nodes
        ):
            return _qualified(scopes[:depth], "()"), is_parameter
    return "", False


def scope_of(scopes: Scopes) -> str:
    """How binding() would name the innermost function."""
    return _qualified(scopes, "()")


def own_nodes(scope: ast.AST) -> Iterator[ast.AST]:
    pending = [scope]
    for node in pending:
        for child in ast.iter_child_nodes(node):
            if not isinstance(child, Function | ast.ClassDef):
                pending.append(child)
                yield child


def with_ancestors(tree: ast.AST) -> Iterator[tuple[ast.AST, tuple[ast.AST, ...]]]:
    """Each node in source order, with the nodes around it, outermost first."""
    pending: list[tuple[ast.AST, tuple[ast.AST, ...]]] = [(tree, ())]
    while pending:
        node, ancestors = pending.pop()
        yield node, ancestors
        inner = (*ancestors, node)
        pending += [(child, inner) for child in reversed(list(ast.iter_child_nodes(node)))]


def scopes_among(ancestors: tuple[ast.AST, ...]) -> Scopes:
    return [each for each in ancestors if isinstance(each, Function | ast.ClassDef)]


def _qualified(scopes: Scopes, after_function: str) -> str:
    return ".".join(
        getattr(scope, "name", "<lambda>") + (after_function if isinstance(scope, Function) else "")
        for scope in scopes
    )
