"""Where gradients could be cleared sooner, and where autograd could be turned off."""

import ast
import re

from graphtrace.source.edits import ClearSooner, NoGrad
from graphtrace.source.layout import DEFINITIONS, Layout, Position, words_in
from graphtrace.source.parsing import last_name

USES_GRADIENTS = re.compile(r"(?!no_grad|requires_grad).*(grad|backward|^step$|unscale).*")
RUNS_BACKWARD = re.compile(r".*backward|grad|vjp|jacobian|hessian|enable_grad|set_grad_enabled")
JUMPS = (ast.Break, ast.Continue, ast.Return, ast.Yield, ast.YieldFrom, ast.Await)
SHARED_WITH_TRAINING = ("forward", "__call__", "__init__")


class Autograd:
    def __init__(self, file: str, layout: Layout) -> None:
        self._file, self._layout, tree = file, layout, layout.tree
        self._definitions = [each for each in ast.walk(tree) if isinstance(each, DEFINITIONS)]
        self._imports_torch_at = min(
            (each.lineno for each in tree.body if _binds_torch(each)), default=None
        )

    @property
    def has_backward(self) -> bool:
        return "backward" in map(last_name, ast.walk(self._layout.tree))

    def clearing_after(self, function: str, line: int) -> ClearSooner | None:
        """A zero_grad() further down that could come before this line."""
        position = self._layout.running_at(function, line)
        while position:
            for index in range(position.index + 1, len(position.block)):
                if found := self._clearing(position.at(index), position.index):
                    return found
            position = position.parent
        return None

    def _clearing(self, clearing: Position, running: int) -> ClearSooner | None:
        match clearing.statement:
            case ast.Expr(ast.Call(ast.Attribute(owner, "zero_grad"), [], options)) if (
                all(ast.unparse(each) == "set_to_none=True" for each in options)
                and clearing.starts_line
                and clearing.at(clearing.index + 1).starts_line
            ):
                names = tuple(ast.unparse(owner).split("."))
            case _:
                return None
        first = clearing.index
        while first and self._leaves_gradients_alone(clearing.block[first - 1], names):
            first -= 1
        while not clearing.at(first).starts_line:
            first += 1
        if first > running or not all(map(str.isidentifier, names)):
            return None
        return ClearSooner(self._file, clearing.at(first).gap, clearing.statement.lineno, names)

    def _leaves_gradients_alone(self, statement: ast.stmt, owner: tuple[str, ...]) -> bool:
        for node in ast.walk(statement):
            is_stored = isinstance(getattr(node, "ctx", None), ast.Store | ast.Del)
            if isinstance(node, JUMPS) or (is_stored and last_name(node) in owner):
                return False
        is_definition = isinstance(statement, (*DEFINITIONS, ast.Import, ast.ImportFrom))
        is_text = isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)
        return not is_definition and not is_text and not self._reaches(statement, USES_GRADIENTS)

    def _reaches(self, node: ast.AST, pattern: re.Pattern[str]) -> bool:
        """Whether it, or a function of this file that it names, has such an attribute or call."""
        pending = [node]
        for each in pending:
            parts = [
                getattr(part, "func", part)
                for part in ast.walk(each)
                if isinstance(part, ast.Attribute | ast.Call)
            ]
            names = set(filter(None, map(last_name, parts)))
            if any(map(pattern.fullmatch, names)):
                return True
            pending += [
                other
                for other in self._definitions
                if other.name in names
                and other not in pending
                and not isinstance(other, ast.ClassDef)
            ]
        return False

    def no_grad_around(self, function: str, line: int) -> list[NoGrad]:
        """The function, then the statements from the outermost in, that could run under no_grad."""
        position = self._layout.running_at(function, line)
        if not position or self._imports_torch_at is None or line < self._imports_torch_at:
            return []
        scope, found = position.scope, []
        if getattr(scope, "name", "") in SHARED_WITH_TRAINING:
            return []
        while position:
            statement = position.statement
            is_alone = position.starts_line and position.at(position.index + 1).starts_line
            if is_alone and self._can_turn_off(statement):
                found.append(NoGrad(self._file, statement.lineno, statement.end_lineno or line))
            position = position.parent
        is_plain = isinstance(scope, ast.FunctionDef) and scope.lineno > self._imports_torch_at
        if is_plain and isinstance(scope, ast.FunctionDef) and self._can_turn_off(scope):
            found.append(NoGrad(self._file, scope.lineno, scope.end_lineno or line, scope.name))
        return found[::-1]

    def _can_turn_off(self, node: ast.stmt) -> bool:
        is_paused = any(
            isinstance(e, ast.Yield | ast.YieldFrom | ast.Await) for e in ast.walk(node)
        )
        asks = {"requires_grad", "grad_fn", "is_grad_enabled", "register_hook", "retain_grad"}
        return not (
            is_paused
            or asks & {each.attr for each in ast.walk(node) if isinstance(each, ast.Attribute)}
            or self._reaches(node, RUNS_BACKWARD)
        )


def _binds_torch(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Import) and "torch" in words_in(statement)
