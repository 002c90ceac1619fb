"""What a rule is given, and what it gives back."""

import ast
import re
from collections.abc import Callable
from dataclasses import dataclass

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
    in_ipython: bool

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
