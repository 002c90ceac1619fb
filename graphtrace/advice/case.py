"""What a rule is given, and what it gives back."""

import ast
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto

from graphtrace.advice.reference import Reference
from graphtrace.model.host import Cache
from graphtrace.model.paths import Anchorage, Hop, Link
from graphtrace.model.verdict import Reason, Status
from graphtrace.source import parsing
from graphtrace.source.statements import Store

SAME = "Gradients stay the same."
UNLESS_BACKWARD = "Gradients stay the same, unless you call backward() through the stored values."
HOOKS = {Hop(Link.INNER, name) for name in ("hooks", "post-hooks", "pre-hooks")}
HOOKS.add(Hop(Link.ATTRIBUTE, "_backward_hooks"))
NOT_ONE_TENSOR = ast.List | ast.Tuple | ast.Dict | ast.ListComp | ast.DictComp | ast.GeneratorExp


class Cycle(Enum):
    GARBAGE = auto()
    FROZEN = auto()
    STUCK = auto()


@dataclass
class Case:
    reference: Reference
    reason: Reason
    kind: str
    store: Store | None = None
    maker: Store | None = None  # the statement that made one of a cycle's objects
    types: set[str] = field(default_factory=set)  # on the chain, and around its loop
    hops: set[Hop] = field(default_factory=set)  # likewise
    loop_has_saved_tensor: bool = False
    target_type: str = ""
    container_type: str = ""
    is_mapping: bool = False
    piles: bool = False  # many items, not one
    holds_tensors: bool = False  # the references point straight at tensors
    holds_scalars: bool = False
    is_mostly_unused: bool = False  # its tensors use under half of their buffers
    needs_tensors: bool = False  # the source passes its items to torch.stack or the like
    chained: bool = False  # one graph that several passes have extended
    has_one_leaf: bool = False  # however many steps the graph spans
    link: str = ""  # the attribute by which a linked structure goes on, if it is one
    is_spent: bool = False  # backward has freed the activations, and left the nodes
    has_run: bool = False  # backward has been through these very nodes
    was_backpropagated: bool = False  # or through others from the same lines
    feeds_backward: bool = False  # the source computes a loss from what is stored
    is_parameters: bool = False
    is_in_optimizer: bool = False
    can_be_fixed: bool = True  # it is the user's to change, and dropping it frees something
    bound: int | None = None
    cycle: Cycle | None = None
    gc_enabled: bool = True
    in_ipython: bool = False
    capacity: str = ""  # of a buffer in host memory
    caches: list[Cache] = field(default_factory=list)

    @property
    def name(self) -> str:
        return f"`{self.reference.container}`"

    @property
    def tensors(self) -> str:
        return self.name if self.holds_tensors else f"each tensor in {self.name}"

    @property
    def anchorage(self) -> Anchorage:
        return self.reference.path.root.anchorage

    @property
    def is_leak(self) -> bool:
        return self.reason.status == Status.LEAK

    @property
    def piles_up(self) -> bool:
        return self.piles and self.is_leak

    @property
    def is_chain(self) -> bool:
        return self.kind == "graph" and self.chained and not self.piles

    @property
    def holds_scalars_on_buffers(self) -> bool:
        return self.holds_scalars and self.is_mostly_unused

    @property
    def value(self) -> ast.AST:
        """What the statement stores."""
        body = parsing.parse(self.store.value if self.store else "").body
        return body[0].value if body and isinstance(body[0], ast.Expr) else ast.Constant(None)

    def with_value(self, *methods: str) -> str | None:
        """The statement, with `methods` called on the value that it stores."""
        store = self.store
        is_array = methods == ("copy",)
        if not store or not store.value or not (self.holds_tensors or is_array):
            return None
        if "\n" in store.statement or isinstance(self.value, NOT_ONE_TENSOR):
            return None
        statement = parsing.parse(store.statement)
        for node in ast.walk(statement):
            if isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Tuple | ast.List):
                return None
            if isinstance(node, ast.Call) and parsing.last_name(node.func) in ("extend", "update"):
                return None
            if isinstance(node, ast.AugAssign) and self.piles:
                return None
        for node in ast.walk(statement):
            value = getattr(node, "value", None)
            if isinstance(node, ast.Call) and node.args:
                value = node.args[-1]
            if isinstance(value, ast.expr) and ast.unparse(value) == store.value:
                changed = _without_detach(value) if methods == ("item",) else value
                for method in methods:
                    changed = ast.Call(ast.Attribute(changed, method), [], [])
                return ast.unparse(_Replace(value, changed).visit(statement))
        return None


def _without_detach(value: ast.expr) -> ast.expr:
    match value:
        case ast.Call(ast.Attribute(inner, "detach" | "cpu"), []):
            return _without_detach(inner)
    return value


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
