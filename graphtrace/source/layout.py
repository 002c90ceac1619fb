"""Where each statement of a file stands: its scope, its block and its lines."""

import ast
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

from graphtrace.source.edits import Gap

Scope = ast.Module | ast.FunctionDef | ast.AsyncFunctionDef
DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


@dataclass(frozen=True, eq=False)
class Position:
    scope: Scope
    parent: "Position | None"  # of the compound statement that it is in
    block: list[ast.stmt]
    index: int  # the block's length stands for its end
    is_indented: bool  # and not on its header's line, or an `elif`

    @property
    def statement(self) -> ast.stmt:
        return self.block[self.index]

    def at(self, index: int) -> "Position":
        return Position(self.scope, self.parent, self.block, index, self.is_indented)

    @property
    def starts_line(self) -> bool:
        if not 0 < self.index < len(self.block):
            return self.is_indented
        return self.is_indented and self.block[self.index - 1].end_lineno != self.statement.lineno

    @property
    def gap(self) -> Gap:
        """Of a position that starts a line."""
        if not self.index:
            return Gap(self.statement.lineno, is_after=False)
        previous = self.at(self.index - 1)
        while not previous.starts_line:
            previous = self.at(previous.index - 1)
        return Gap(previous.statement.lineno, is_after=True)


def blocks_of(node: ast.AST) -> list[list[ast.stmt]]:
    parts = [node, *getattr(node, "handlers", []), *getattr(node, "cases", [])]
    blocks = (getattr(part, name, []) for part in parts for name in ("body", "orelse", "finalbody"))
    return [block for block in blocks if block]


@lru_cache(maxsize=1 << 14)
def words_in(node: ast.AST) -> frozenset[str]:
    """Every variable that it mentions, in any way."""
    found = set[str]()
    for each in ast.walk(node):
        match each:
            case ast.Name(name) | ast.arg(name):
                found.add(name)
            case ast.alias(name, other):
                found.add(other or name.partition(".")[0])
            case ast.Global(names) | ast.Nonlocal(names):
                found.update(names)
            case _:
                found.update(filter(None, (getattr(each, key, None) for key in ("name", "rest"))))
    return frozenset(found)


class Layout:
    def __init__(self, tree: ast.Module, lines: list[str]) -> None:
        self.tree, self._lines = tree, lines
        self._by_line: dict[tuple[str, int], Position] = {}
        for scope in ast.walk(tree):
            if isinstance(scope, Scope):
                name = getattr(scope, "name", "<module>")
                for position in self._positions(scope, None, scope.body):
                    if position.starts_line:
                        self._by_line |= {(name, n): position for n in _own_lines(position)}

    def running_at(self, function: str, line: int) -> Position | None:
        """The statement that starts this line of a function, given by its qualified name."""
        return self._by_line.get((function.rpartition(".")[2], line))

    def _positions(
        self, scope: Scope, parent: Position | None, block: list[ast.stmt]
    ) -> Iterator[Position]:
        is_indented = bool(block) and self._starts_line(block[0])
        for index, statement in enumerate(block):
            yield (position := Position(scope, parent, block, index, is_indented))
            for inner in blocks_of(statement) if not isinstance(statement, DEFINITIONS) else ():
                yield from self._positions(scope, position, inner)

    def _starts_line(self, statement: ast.stmt) -> bool:
        line = self._lines[statement.lineno - 1].encode(errors="replace")
        is_elif = line[statement.col_offset :].startswith(b"elif") and isinstance(statement, ast.If)
        return not is_elif and not line[: statement.col_offset].strip()


def _own_lines(position: Position) -> range:
    """Of a compound statement, its header."""
    statement = position.statement
    inner = blocks_of(statement)
    last = inner[0][0].lineno - 1 if inner else statement.end_lineno or 0
    return range(statement.lineno, max(last, statement.lineno) + 1)
