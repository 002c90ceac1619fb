"""Which names each statement of one scope may still read before they are bound again."""

import ast
from collections import defaultdict
from dataclasses import dataclass, replace

from graphtrace.source.parsing import last_name

Names = frozenset[str]
# Any other context manager may swallow an error, and so skip the rest of its block.
PASS_ERRORS_ON = {"no_grad", "inference_mode", "enable_grad", "set_grad_enabled", "autocast"}
PASS_ERRORS_ON |= {"open", "device", "tqdm", "accumulate", "no_sync", "record_function", "profile"}


def reads(*nodes: ast.AST | None) -> Names:
    """`del` counts, since it needs the name to be bound."""
    return frozenset(
        each.id
        for node in filter(None, nodes)
        for each in ast.walk(node)
        if isinstance(each, ast.Name) and not isinstance(each.ctx, ast.Store)
    ) | {
        each.target.id
        for node in filter(None, nodes)
        for each in ast.walk(node)
        if isinstance(each, ast.AugAssign) and isinstance(each.target, ast.Name)
    }


def binds(target: ast.expr | None) -> Names:
    match target:
        case ast.Name(name):
            return frozenset([name])
        case ast.Tuple(parts) | ast.List(parts):
            return frozenset().union(*map(binds, parts))
        case ast.Starred(inner):
            return binds(inner)
    return frozenset()


@dataclass(frozen=True)
class _Exits:
    """What is live wherever control may jump."""

    on_break: Names = frozenset()
    on_continue: Names = frozenset()
    on_error: Names = frozenset()  # or on a return through `finally`


class Liveness:
    def __init__(self, body: list[ast.stmt]) -> None:
        self.before: dict[ast.stmt, Names] = defaultdict(frozenset)
        self.between_turns: dict[ast.stmt, Names] = defaultdict(frozenset)  # of each loop
        self._block(body, frozenset(), _Exits())

    def _block(self, body: list[ast.stmt], live: Names, exits: _Exits) -> Names:
        live |= exits.on_error
        for statement in reversed(body):
            live = self._statement(statement, live, exits) | exits.on_error
            self.before[statement] |= live
        return live

    def _statement(self, node: ast.stmt, after: Names, exits: _Exits) -> Names:
        match node:
            case ast.Assign(targets):
                return after.difference(*map(binds, targets)) | reads(node)
            case ast.AnnAssign(target, _, ast.expr()):
                return after - binds(target) | reads(node)
            case ast.Return() | ast.Raise():
                return reads(node)
            case ast.Break():
                return exits.on_break
            case ast.Continue():
                return exits.on_continue
            case ast.If(test, body, orelse):
                return reads(test).union(*(self._block(b, after, exits) for b in (body, orelse)))
            case ast.For() | ast.AsyncFor() | ast.While():
                return self._loop(node, after, exits)
            case ast.With(items, body) | ast.AsyncWith(items, body):
                managers = {last_name(getattr(e.context_expr, "func", e)) for e in items}
                if not managers <= PASS_ERRORS_ON:
                    exits = replace(exits, on_error=exits.on_error | after)
                return self._block(body, after, exits) | reads(*items)
            case ast.Try() | ast.TryStar():
                return self._try(node, after, exits)
            case ast.Match(subject, cases):
                tests = [part for case in cases for part in (case.pattern, case.guard)]
                bodies = (self._block(case.body, after, exits) for case in cases)
                return after.union(reads(subject, *tests), *bodies)
        return after | reads(node)

    def _loop(self, node: ast.For | ast.AsyncFor | ast.While, after: Names, exits: _Exits) -> Names:
        target, test = getattr(node, "target", None), getattr(node, "test", None)
        # Whatever a turn reads before binding is live at its start, so two passes are enough.
        head = self._block(node.orelse, after, exits) | reads(target, test)
        head |= self.between_turns[node]
        for _ in range(2):
            inner = replace(exits, on_break=after, on_continue=head)
            wider = head | self._block(node.body, head, inner) - binds(target)
            if wider == head:
                break
            head = wider
        self.between_turns[node] = head
        return head | reads(getattr(node, "iter", None))

    def _try(self, node: ast.Try | ast.TryStar, after: Names, exits: _Exits) -> Names:
        onwards = after | exits.on_break | exits.on_continue
        self._block(node.finalbody, onwards, exits)
        # An error can come at any point, and a handler or `finally` can go on to anywhere.
        live = exits.on_error | onwards | reads(*node.handlers, *node.finalbody)
        inner = replace(exits, on_error=live)
        for handler in node.handlers:
            self._block(handler.body, after, inner)
        return self._block(node.body, self._block(node.orelse, after, inner), inner)
