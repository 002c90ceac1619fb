"""Looks at the user's running frames, and finds the blocks that an edit would have freed by now."""

import inspect
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import FrameType

from graphtrace.model.authors import Author
from graphtrace.runtime.native.loader import extension
from graphtrace.snapshots.wire import Message
from graphtrace.source.edits import ClearSooner, Drop
from graphtrace.source.program import Program

MOST_AT_ONCE = 64
MOST_LARGE_WALKS = 3  # of one value


@dataclass(frozen=True, eq=False)
class Line:
    """What could have been done before a line of the user's."""

    drops: list[Drop]
    clearing: ClearSooner | None


@dataclass
class Sighting:
    freed: list[tuple[int, list[Drop]]] = field(default_factory=list)  # by address
    unsafe: list[Drop] = field(default_factory=list)  # it would run a finalizer sooner


class Probe:
    def __init__(self, program: Program) -> None:
        self._program = program
        self._lines: dict[tuple[str, str, int], Line] = {}
        self._large_walks: dict[Drop, tuple[int, int]] = {}  # a value's id, and how many

    def lines(self, frame: FrameType | None) -> Iterator[tuple[FrameType, Line]]:
        while frame:
            if extension().author_of((code := frame.f_code).co_filename) == Author.USER:
                key = code.co_filename, code.co_name, frame.f_lineno or 0
                if key not in self._lines:
                    file, is_main = self._program[key[0]], frame.f_globals.get("__name__")
                    drops = file.dead.at(*key[1:], owns_globals=is_main == "__main__")
                    self._lines[key] = Line(drops, file.autograd.clearing_after(*key[1:]))
                yield frame, self._lines[key]
            frame = frame.f_back

    def look(self, lines: list[tuple[FrameType, Line]]) -> Sighting:
        native = extension()
        dead = [
            (frame, drop)
            for frame, line in lines
            for drop in line.drops
            if native.may_hold_memory(frame, drop.name) and not self._is_walked_out(frame, drop)
        ][:MOST_AT_ONCE]
        content = dead and native.freed_by_variables([(frame, drop.name) for frame, drop in dead])
        if not content:
            return Sighting()
        message = Message.of(content)

        def among(bits: int) -> list[tuple[FrameType, Drop]]:
            return [each for at, each in enumerate(dead) if bits >> at & 1]

        for frame, drop in among(message.number("large")):
            value = id(native.variable(frame, drop.name))
            known, count = self._large_walks.get(drop, (value, 0))
            self._large_walks[drop] = value, 1 + count * (known == value)
        addresses, owners = (column.tolist() for column in message.table("freed").values())
        drops = {bits: [drop for _, drop in among(bits)] for bits in set(owners)}
        return Sighting(
            [(address, drops[bits]) for address, bits in zip(addresses, owners, strict=True)],
            [drop for _, drop in among(message.number("observed"))],
        )

    def _is_walked_out(self, frame: FrameType, drop: Drop) -> bool:
        """A large value that stays dead, such as raw data, would be walked at every line."""
        value, count = self._large_walks.get(drop, (0, 0))
        return count >= MOST_LARGE_WALKS and value == id(extension().variable(frame, drop.name))

    def gradients(self, frame: FrameType, clearing: ClearSooner) -> list[int]:
        """The addresses that its zero_grad() would free."""
        native, torch = extension(), sys.modules["torch"]
        first, *others = clearing.owner
        owner = native.variable(frame, first)
        owner = frame.f_globals.get(first) if owner is None else owner
        for name in others:
            modules = inspect.getattr_static(owner, "_modules", {})
            owner = inspect.getattr_static(owner, name, modules.get(name))
        # Any other zero_grad(), such as accelerate's, may do something else.
        clear = inspect.getattr_static(type(owner), "zero_grad", None)
        if clear is torch.optim.Optimizer.zero_grad:
            weights = [each for group in vars(owner)["param_groups"] for each in group["params"]]
        elif clear is torch.nn.Module.zero_grad:
            weights = list(torch.nn.Module.parameters(owner))
        else:
            return []
        found = (each.grad for each in weights if each.is_leaf)
        return [
            native.data_address(each) for each in found if each is not None and each._base is None
        ]
