"""What a rule is given, and what it gives back."""

import ast
import re
from collections.abc import Callable
from dataclasses import dataclass

from graphtrace.explain.kept_at import Reference
from graphtrace.source.statements import Store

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
    has_one_leaf: bool  # however many steps the graph spans
    link: str  # the attribute by which a linked structure goes on, if it is one
    is_spent: bool  # backward has freed the activations, and left the nodes
    was_backpropagated: bool
    is_parameters: bool
    bound: int | None
    cycle: str | None  # "stuck", "frozen" or "garbage"
    gc_enabled: bool
    in_ipython: bool

    @property
    def name(self) -> str:
        return f"`{self.reference.container}`"

    def with_value(self, *methods: str) -> str | None:
        """The statement, with `methods` called on the value that it stores."""
        store = self.store
        if not store or not store.value or not self.holds_tensors or "\n" in store.statement:
            return None
        if re.match(r"\(?[\w.]+,", store.statement) or ".extend(" in store.statement:
            return None
        statement = ast.parse(store.statement)
        for node in ast.walk(statement):
            value = getattr(node, "value", None)
            if isinstance(node, ast.Call) and node.args:
                value = node.args[-1]
            if isinstance(value, ast.expr) and ast.unparse(value) == store.value:
                changed = value
                for method in methods:
                    changed = ast.Call(ast.Attribute(changed, method), [], [])
                return ast.unparse(_Replace(value, changed).visit(statement))
        return None


class _Replace(ast.NodeTransformer):
    def __init__(self, old: ast.expr, new: ast.expr) -> None:
        self.old, self.new = old, new

    def visit(self, node: ast.AST) -> ast.AST:
        return self.new if node is self.old else self.generic_visit(node)


@dataclass
class Advice:
    cause: str
    fix: str = ""
    gradients: str = ""
    fixed_line: str | None = None


Rule = Callable[[Case], Advice | None]
