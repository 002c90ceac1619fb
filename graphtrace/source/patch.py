"""Turns edits into one unified diff. It changes no file."""

import ast
import difflib
import io
import os
import tokenize
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import libcst as cst
from libcst.metadata import MetadataWrapper, PositionProvider

from graphtrace.source.edits import ClearSooner, Drop, Edit, Gap, NoGrad, Rewrite, statements_for

NO_GRAD = cst.parse_expression("torch.no_grad()")


def is_within(file: str, folder: Path) -> bool:
    """`patch` refuses to leave its working folder."""
    return os.path.isfile(file) and Path(file).resolve().is_relative_to(folder.resolve())


def line_of(file: str, number: int) -> str:
    with tokenize.open(file) as source:
        return "".join(source.readlines()[number - 1 : number]).strip()


def unified_diff(edits: Iterable[Edit], folder: Path) -> str:
    """For `patch -p1` in `folder`. Bytes that are not UTF-8 come as surrogate escapes."""
    by_file: dict[str, list[Edit]] = defaultdict(list)
    for edit in edits:
        by_file[edit.file].append(edit)
    pieces = []
    for file, its_edits in sorted(by_file.items()):
        old = Path(file).read_bytes()
        name = os.fsencode(Path(file).resolve().relative_to(folder.resolve()))
        # The tab ends a name that has spaces.
        a, b = (b"%s/%s%s" % (side, name, b"\t" * (b" " in name)) for side in (b"a", b"b"))
        before, after = (io.BytesIO(each).readlines() for each in (old, edited(old, its_edits)))
        for line in difflib.diff_bytes(difflib.unified_diff, before, after, a, b):
            pieces.append(
                line if line.endswith(b"\n") else line + b"\n\\ No newline at end of file\n"
            )
    return b"".join(pieces).decode(errors="surrogateescape")


def edited(source: bytes, edits: list[Edit]) -> bytes:
    return MetadataWrapper(cst.parse_module(source)).visit(_Editor(edits)).bytes


class _Editor(cst.CSTTransformer):
    METADATA_DEPENDENCIES = (PositionProvider,)

    def __init__(self, edits: list[Edit]) -> None:
        self._edits = edits

    def leave_Module(self, original_node: cst.Module, updated_node: cst.Module) -> cst.Module:
        return updated_node.with_changes(body=self._block(original_node.body, updated_node.body))

    def leave_IndentedBlock(
        self, original_node: cst.IndentedBlock, updated_node: cst.IndentedBlock
    ) -> cst.IndentedBlock:
        return updated_node.with_changes(body=self._block(original_node.body, updated_node.body))

    def on_leave(self, original_node: Any, updated_node: Any) -> Any:
        if isinstance(original_node, cst.SimpleStatementLine | cst.SimpleStatementSuite):
            for edit in self._edits:
                if isinstance(edit, Rewrite) and edit.line == self._line(original_node.body[0]):
                    updated_node = updated_node.with_changes(
                        body=_rewritten(updated_node.body, edit)
                    )
        return super().on_leave(original_node, updated_node)

    def _line(self, node: cst.CSTNode) -> int:
        return int(self.get_metadata(PositionProvider, node).start.line)

    def _block(self, old: Sequence[cst.CSTNode], new: Sequence[Any]) -> list[Any]:
        by_line = dict(zip(map(self._line, old), new, strict=True))
        moved = {each.line for each in self._edits if isinstance(each, ClearSooner)}
        body: list[Any] = []
        blank_lines: list[cst.EmptyLine] = []
        for line, statement in by_line.items():
            body += self._added(Gap(line, False), by_line)
            if line in moved:  # its comments go with it, and its blank lines stay
                blank_lines = [each for each in statement.leading_lines if not each.comment]
            else:
                leading, blank_lines = [*blank_lines, *statement.leading_lines], []
                body.append(self._without_grad(statement.with_changes(leading_lines=leading), line))
            body += self._added(Gap(line, True), by_line)
        return body

    def _added(self, gap: Gap, by_line: dict[int, Any]) -> list[Any]:
        if gap.line not in by_line:
            return []
        here = [e for e in self._edits if isinstance(e, Drop | ClearSooner) and e.gap == gap]
        moved = [by_line[each.line] for each in here if isinstance(each, ClearSooner)]
        drops = sorted((each for each in here if isinstance(each, Drop)), key=lambda e: e.name)
        return [*map(cst.parse_statement, statements_for(drops))] + [
            each.with_changes(leading_lines=[line for line in each.leading_lines if line.comment])
            for each in moved
        ]

    def _without_grad(self, statement: Any, line: int) -> Any:
        if not any(isinstance(each, NoGrad) and each.line == line for each in self._edits):
            return statement
        if isinstance(statement, cst.FunctionDef):
            return statement.with_changes(
                decorators=[*statement.decorators, cst.Decorator(NO_GRAD)]
            )
        body = cst.IndentedBlock([statement.with_changes(leading_lines=[])])
        return cst.With([cst.WithItem(NO_GRAD)], body, leading_lines=statement.leading_lines)


def _rewritten(statements: Sequence[Any], edit: Rewrite) -> list[Any]:
    """Keeps the user's spelling of every part that has not changed."""
    old = max(statements, key=lambda e: difflib.SequenceMatcher(None, _plain(e), edit.new).ratio())
    old.visit(spellings := _Spellings())
    new: Any = cst.ensure_type(cst.parse_statement(edit.new), cst.SimpleStatementLine).body[0]
    new = new.visit(_Respell(spellings.found)).with_changes(semicolon=old.semicolon)
    return [new if each is old else each for each in statements]


def _plain(node: cst.CSTNode) -> str:
    code = cst.Module([]).code_for_node(node)
    is_expression = isinstance(node, cst.BaseExpression)
    return ast.unparse(ast.parse(f"[{code}]" if is_expression else code))


class _Spellings(cst.CSTVisitor):
    def __init__(self) -> None:
        self.found: dict[str, cst.CSTNode] = {}

    def on_visit(self, node: cst.CSTNode) -> bool:
        if isinstance(node, _SPELLED):
            self.found.setdefault(_plain(node), node)
        return not isinstance(node, cst.FormattedString)


class _Respell(cst.CSTTransformer):
    def __init__(self, spellings: dict[str, cst.CSTNode]) -> None:
        self._spellings = spellings

    def on_leave(self, original_node: Any, updated_node: Any) -> Any:
        is_spelled = isinstance(original_node, _SPELLED)
        return (
            self._spellings.get(_plain(original_node), updated_node) if is_spelled else updated_node
        )


_SPELLED = (cst.Call, cst.Subscript, cst.SimpleString, cst.FormattedString, cst.Float)
