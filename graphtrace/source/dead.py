"""The variables that are dead while a line runs, and where each could be deleted."""

import ast
import re
from collections.abc import Iterator

from graphtrace.source.edits import Drop
from graphtrace.source.layout import DEFINITIONS, Layout, Position, Scope, blocks_of, words_in
from graphtrace.source.liveness import Liveness, Names, binds
from graphtrace.source.parsing import last_name

SEES_EVERY_NAME = {"locals", "globals", "eval", "exec", "breakpoint", "set_trace"}
# These reach variables from elsewhere, or use memory that no reference keeps.
UNSAFE_IN_FILE = re.compile(
    r"f_locals|f_globals|f_back|_getframe|import __main__|from __main__|sys\.modules"
    r"|Stream\b|CUDAGraph|cuda\.graph|data_ptr|array_interface"
)
USE_UP_AT_ONCE = {
    "sum",
    "max",
    "min",
    "any",
    "all",
    "list",
    "tuple",
    "set",
    "dict",
    "sorted",
    "join",
}
COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
MAY_SKIP_PARTS = (ast.IfExp, ast.BoolOp, ast.Compare, ast.Lambda, *COMPREHENSIONS)


class DeadVariables:
    def __init__(self, file: str, text: str, layout: Layout) -> None:
        self._file, self._text, self._layout = file, text, layout
        self._is_unsafe = bool(UNSAFE_IN_FILE.search(text))
        self._scopes: dict[Scope, tuple[Names, Liveness]] = {}

    def at(self, function: str, line: int, owns_globals: bool) -> list[Drop]:
        """Only the main script owns its globals: any module may read those of another."""
        position = self._layout.running_at(function, line)
        if not position or self._is_unsafe or (function == "<module>" and not owns_globals):
            return []
        if position.scope not in self._scopes:
            self._scopes[position.scope] = self._own(position.scope), Liveness(position.scope.body)
        (names, liveness), statement = self._scopes[position.scope], position.statement
        names -= _bound_meanwhile(position)
        drops = []
        for name in sorted(names - liveness.before[statement]):
            if isinstance(statement, ast.For | ast.While) and name in words_in(statement):
                drops += self._between_turns(position, name, liveness)
            elif not blocks_of(statement) or name not in words_in(statement):
                drops.append(self._earliest(position, name, liveness))
        return drops

    def _between_turns(self, loop: Position, name: str, liveness: Liveness) -> list[Drop]:
        """The next batch is made while the last one still has its name."""
        body = blocks_of(loop.statement)[0]
        last = self._layout.running_at(getattr(loop.scope, "name", "<module>"), body[0].lineno)
        skips_end = any(isinstance(each, ast.Continue) for each in ast.walk(loop.statement))
        if not last or last.block is not body or skips_end:
            return []
        is_live = name in liveness.between_turns[loop.statement]
        return [] if is_live else [self._earliest(last.at(len(body)), name, liveness)]

    def _earliest(self, position: Position, name: str, liveness: Liveness) -> Drop:
        def can_pass(statement: ast.stmt) -> bool:
            return name not in words_in(statement) and name not in liveness.before[statement]

        best = position
        while True:
            if position.index and can_pass(position.block[position.index - 1]):
                position = position.at(position.index - 1)
            elif not position.index and position.parent and can_pass(position.parent.statement):
                position = position.parent
            else:
                return Drop(self._file, best.gap, name, _is_bound(best, name))
            if position.starts_line and not _is_docstring(position):
                best = position

    def _own(self, scope: Scope) -> Names:
        """Its variables that no other code can read."""
        nodes = list(_nodes_that_run_now(scope))
        # In an inner function too, where globals() and eval() reach this scope.
        if any(_sees_every_name(each) for each in ast.walk(scope) if isinstance(each, ast.Call)):
            return frozenset()
        names = _variables(scope) - _used_later(scope) - {"self", "cls"}
        names -= {each.name for each in nodes if isinstance(each, ast.ExceptHandler)}
        # pandas reads @name in a query.
        return frozenset(name for name in names if f"@{name}" not in self._text)


def _sees_every_name(call: ast.Call) -> bool:
    if not isinstance(call.func, ast.Name):
        return last_name(call.func) in ("set_trace", "interact")
    return call.func.id in SEES_EVERY_NAME or (call.func.id in ("vars", "dir") and not call.args)


def _nodes_that_run_now(scope: ast.AST) -> Iterator[ast.AST]:
    pending = list(ast.iter_child_nodes(scope))
    for node in pending:
        yield node
        if not isinstance(node, (*DEFINITIONS, ast.Lambda)):
            pending += ast.iter_child_nodes(node)


def _variables(scope: ast.AST) -> Names:
    nodes = list(_nodes_that_run_now(scope))
    private = {
        part
        for each in nodes
        if isinstance(each, ast.comprehension)
        for part in ast.walk(each.target)
    }
    names = {each.arg for each in nodes if isinstance(each, ast.arg)} | {
        each.id
        for each in nodes
        if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Store) and each not in private
    }
    shared = (each.names for each in nodes if isinstance(each, ast.Global | ast.Nonlocal))
    return frozenset(names.difference(*shared))


def _used_later(scope: ast.AST) -> Names:
    """By its functions, classes and lazy generators."""
    nodes, found = list(_nodes_that_run_now(scope)), set[str]()
    used_up = {
        argument
        for each in nodes
        if isinstance(each, ast.Call) and last_name(each.func) in USE_UP_AT_ONCE
        for argument in each.args[:1]
    }
    for node in nodes:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda):
            found |= _free_names(node)
        elif isinstance(node, ast.ClassDef):
            inner = list(_nodes_that_run_now(node))
            found |= _used_later(node) | {each.id for each in inner if isinstance(each, ast.Name)}
        elif isinstance(node, ast.GeneratorExp) and node not in used_up:
            found |= words_in(node)
    return frozenset(found)


def _free_names(function: ast.AST) -> Names:
    declared = (each.names for each in ast.walk(function) if isinstance(each, ast.Global))
    inner = {each.id for each in _nodes_that_run_now(function) if isinstance(each, ast.Name)}
    shared = (e.names for e in _nodes_that_run_now(function) if isinstance(e, ast.Nonlocal))
    free = (inner | _used_later(function)).union(*shared) - _variables(function)
    return frozenset(free.union(*declared))


def _bound_meanwhile(position: Position) -> Names:
    """Names that may get a new value while this line is still running."""
    statement, found = position.statement, set[str]()
    for other in position.block[position.index + 1 :]:
        if other.lineno != statement.end_lineno:
            break
        found |= words_in(statement) | words_in(other)
    walruses = (each for each in ast.walk(statement) if isinstance(each, ast.NamedExpr))
    return frozenset(found.union(*(binds(each.target) for each in walruses)))


def _is_docstring(position: Position) -> bool:
    """Or a `from __future__` import. Nothing may come before either."""
    match position.statement:
        case ast.Expr(ast.Constant()) | ast.ImportFrom("__future__"):
            return True
    return False


def _is_bound(position: Position, name: str) -> bool:
    if not position.index:
        scope = position.scope
        return (
            not position.parent
            and not isinstance(scope, ast.Module)
            and any(isinstance(each, ast.arg) and each.arg == name for each in ast.walk(scope.args))
        )
    previous = position.block[position.index - 1]
    if not isinstance(previous, ast.Assign | ast.AugAssign | ast.Expr):
        return False
    pending: list[ast.AST] = [previous]
    for node in pending:
        if isinstance(node, ast.Name) and node.id == name:
            return True
        pending += [] if isinstance(node, MAY_SKIP_PARTS) else ast.iter_child_nodes(node)
    return False
