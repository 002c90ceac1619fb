"""Finds the statements of a source file that store something under a name."""

import ast
from collections.abc import Iterator
from dataclasses import dataclass

from graphtrace.source.parsing import Function, Scopes, binding, function_name, last_name

ADDING_METHODS = {"append", "appendleft", "extend", "insert", "add", "put", "put_nowait", "update"}
ADDING_METHODS |= {"setdefault", "push"}
EMPTY_CALLS = {"zeros", "zeros_like", "ones", "empty", "full", "tensor", "deque", "defaultdict"}
EMPTY_CALLS |= {"list", "dict", "set"}
GRAPHLESS_CALLS = {"detach", "detach_", "item", "tolist", "numpy", "randn", "rand"}

# torch's methods that store into a container of their own.
CONTAINER_OF = {
    "register_hook": "_backward_hooks",
    "register_full_backward_hook": "_backward_hooks",
    "register_forward_hook": "_forward_hooks",
    "register_forward_pre_hook": "_forward_pre_hooks",
    "register_post_accumulate_grad_hook": "_post_accumulate_grad_hooks",
    "add_param_group": "param_groups",
}

# Names to ask for: every in-place update, and every store into a parameter's default value.
IN_PLACE, DEFAULTS = "<in place>", "__defaults__"
MADE_BY = "<made by>"  # and then a class: every assignment of a new instance


@dataclass
class Store:
    name: str
    subscripts: list[str]  # after the name: a constant's repr, or "*"
    scope: str  # "" for a global, "main()" for a local of main(), and "." for an attribute
    classes: list[str]  # for self.name: the method's class, and its subclasses in this file
    how: str  # "add", "assign", "update" (in place), "call", or "register"
    line: int
    last_line: int
    function: str  # a __qualname__
    target: str
    statement: str
    value: str
    reads_itself: bool
    is_empty: bool  # stores a constant, or a fresh container
    is_graphless: bool
    is_parameter: bool  # the name is the function's parameter, and may be anyone's container
    is_backpropagated: bool = False  # the value is a variable that backward() is called on


def find_stores(tree: ast.Module, name: str) -> list[Store]:
    return list(_walk(tree, tree, name, []))


def _walk(module: ast.Module, node: ast.AST, name: str, scopes: Scopes) -> Iterator[Store]:
    for child in ast.iter_child_nodes(node):
        for target, how, value in _writes(child):
            base, subscripts = _split(target)
            if name == DEFAULTS and scopes:
                base, subscripts = _as_default(scopes[-1], base, subscripts)
            if name in (last_name(base), _kind_of_write(how, value)):
                assert isinstance(child, ast.stmt | ast.expr)
                yield _store(module, scopes, child, base, subscripts, how, value)
        inner = [*scopes, child] if isinstance(child, Function | ast.ClassDef) else scopes
        yield from _walk(module, child, name, inner)


def _kind_of_write(how: str, value: ast.expr | None) -> str | None:
    if how == "assign" and isinstance(value, ast.Call):
        return f"{MADE_BY}{last_name(value.func)}"
    return IN_PLACE if how == "update" else None


def _as_default(
    scope: Function | ast.ClassDef, base: ast.expr, subscripts: list[str]
) -> tuple[ast.expr, list[str]]:
    if isinstance(scope, ast.FunctionDef) and isinstance(base, ast.Name):
        names = [each.arg for each in scope.args.posonlyargs + scope.args.args]
        if base.id in (names := names[len(names) - len(scope.args.defaults) :]):
            position = str(names.index(base.id))
            return ast.Attribute(ast.Name(scope.name), DEFAULTS), [position, *subscripts]
    return base, subscripts


def _writes(node: ast.AST) -> Iterator[tuple[ast.expr, str, ast.expr | None]]:
    if isinstance(node, ast.Assign):
        for target in node.targets:
            yield from _assignments(target, node.value)
    elif isinstance(node, ast.AnnAssign | ast.NamedExpr) and node.value:
        yield node.target, "assign", node.value
    elif isinstance(node, ast.AugAssign):
        yield node.target, "update", node.value
    elif isinstance(node, ast.Call):
        yield from _call_writes(node)


def _assignments(target: ast.expr, value: ast.expr) -> Iterator[tuple[ast.expr, str, ast.expr]]:
    if not isinstance(target, ast.Tuple | ast.List):
        yield target, "assign", value
        return
    paired = isinstance(value, ast.Tuple) and len(value.elts) == len(target.elts)
    for at, part in enumerate(target.elts):
        yield from _assignments(part, value.elts[at] if paired else value)  # type: ignore[attr-defined]


def _call_writes(call: ast.Call) -> Iterator[tuple[ast.expr, str, ast.expr | None]]:
    method = last_name(call.func) or ""
    last = call.args[-1] if call.args else None
    owner = call.func.value if isinstance(call.func, ast.Attribute) else ast.Name("")
    if method in ("heappush", "insort") and len(call.args) == 2:
        yield _item_of(call.args[0]), "add", last
    elif method in ("setattr", "register_buffer") and len(call.args) == 2 + (method == "setattr"):
        owner = call.args[0] if method == "setattr" else owner
        yield ast.Attribute(owner, _template(call.args[-2])), "assign", last
    elif method in ADDING_METHODS:
        yield _item_of(owner), "add", last
    elif method in CONTAINER_OF:
        yield _item_of(ast.Attribute(owner, CONTAINER_OF[method])), "register", last
    elif method == "backward" and any(_is_true(k, "create_graph") for k in call.keywords):
        yield ast.Attribute(ast.Name(""), "grad"), "register", None
    elif method.endswith("_") and not method.endswith("__") and method != "detach_":
        while isinstance(owner, ast.Call) and isinstance(owner.func, ast.Attribute):
            if not owner.func.attr.endswith("_"):
                break
            owner = owner.func.value  # x.mul_(a).add_(b)
        yield owner, "update", last
    else:
        yield call.func, "call", last


def _template(name: ast.expr) -> str:
    """As a path spells it: out_* for f"out_{n}"."""
    parts = name.values if isinstance(name, ast.JoinedStr) else [name]
    return "".join(str(part.value) if isinstance(part, ast.Constant) else "*" for part in parts)


def _is_true(keyword: ast.keyword, name: str) -> bool:
    return keyword.arg == name and getattr(keyword.value, "value", None) is True


def _item_of(container: ast.expr) -> ast.expr:
    return ast.Subscript(container, ast.Name("_"))


def _split(target: ast.expr) -> tuple[ast.expr, list[str]]:
    subscripts: list[str] = []
    while True:
        match target:
            case ast.Subscript(inner, ast.Slice()):  # replaces the contents, and adds nothing
                target = inner
            case ast.Subscript(inner, key) | ast.Call(
                ast.Attribute(inner, "setdefault" | "get"), [key, *_]
            ):
                subscripts.insert(0, repr(key.value) if isinstance(key, ast.Constant) else "*")
                target = inner
            case _:
                return target, subscripts


def _store(
    module: ast.Module,
    scopes: Scopes,
    node: ast.stmt | ast.expr,
    base: ast.expr,
    subscripts: list[str],
    how: str,
    value: ast.expr | None,
) -> Store:
    target = ast.unparse(base)
    parts = list(ast.walk(value)) if value else []
    scope, is_parameter = binding(base.id, scopes) if isinstance(base, ast.Name) else (".", False)
    called = last_name(value.func) if isinstance(value, ast.Call) else None
    is_empty = isinstance(value, ast.Constant) or called in EMPTY_CALLS
    is_empty |= isinstance(value, ast.List | ast.Dict | ast.Tuple) and len(parts) <= 2
    return Store(
        name=last_name(base) or "",
        subscripts=subscripts,
        scope=scope,
        classes=_classes(module, scopes) if target.rpartition(".")[0] == "self" else [],
        how=how,
        line=node.lineno,
        last_line=node.end_lineno or node.lineno,
        function=function_name(scopes),
        target=target,
        statement=ast.unparse(node),
        value=ast.unparse(value) if value else "",
        reads_itself=any(isinstance(p, type(base)) and ast.unparse(p) == target for p in parts),
        is_empty=is_empty and how == "assign" and not subscripts,
        is_graphless=_is_graphless(value),
        is_parameter=is_parameter,
        is_backpropagated=_is_backpropagated(value, scopes[-1] if scopes else module),
    )


def _is_backpropagated(value: ast.expr | None, body: ast.AST) -> bool:
    return isinstance(value, ast.Name) and any(
        isinstance(node, ast.Call)
        and (last_name(node.func) or "").endswith("backward")
        and any(last_name(part) == value.id for part in ast.walk(node))
        for node in ast.walk(body)
    )


def _is_graphless(value: ast.expr | None) -> bool:
    match value:
        case ast.Call(ast.Name("float" | "int" | "len")) | ast.Constant():
            return True
        case ast.Call(ast.Attribute(inner, "cpu" | "clone" | "to" | "float")):
            return _is_graphless(inner)
        case ast.Call(ast.Name("tuple" | "list"), [inner]) | ast.ListComp(inner):
            return _is_graphless(inner)
        case ast.GeneratorExp(inner):
            return _is_graphless(inner)
        case ast.Tuple(items):
            return all(map(_is_graphless, items))
        case ast.Call(function):
            return last_name(function) in GRAPHLESS_CALLS
    return False


def _classes(module: ast.Module, scopes: Scopes) -> list[str]:
    names = [scope.name for scope in scopes if isinstance(scope, ast.ClassDef)][-1:]
    for node in ast.walk(module):
        if isinstance(node, ast.ClassDef) and any(last_name(base) in names for base in node.bases):
            names.append(node.name)
    return names
