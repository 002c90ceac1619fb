"""The parts of the user's source that a report quotes or reasons about."""

import ast
import functools
from dataclasses import dataclass, field
from typing import Any

from graphtrace.model.records import from_json, to_json
from graphtrace.source.parsing import parse
from graphtrace.source.statements import (
    CONTAINER_OF,
    DEFAULTS,
    IN_PLACE,
    MADE_BY,
    Store,
    find_stores,
)
from graphtrace.source.texts import Texts
from graphtrace.source.uses import Use, find_uses

LONGEST_LINE = 240


@dataclass
class Sources:
    """Reads files on demand, and remembers the answers: those are what a snapshot file keeps."""

    texts: Texts | None = None  # None in a snapshot that was loaded
    lines: dict[str, str] = field(default_factory=dict)
    stores: dict[str, list[Store]] = field(default_factory=dict)
    uses: dict[str, list[Use]] = field(default_factory=dict)

    def line(self, file: str, number: int) -> str:
        key = f"{number}:{file}"
        if self.texts and key not in self.lines:
            found = _lines(self.texts.of(file))[number - 1 : number]
            self.lines[key] = "".join(found).strip()[:LONGEST_LINE]
        return self.lines.get(key, "")

    def stores_to(self, file: str, name: str) -> list[Store]:
        key = f"{name}:{file}"
        if self.texts and key not in self.stores:
            self.stores[key] = _stores(self.texts.of(file), name)
        return self.stores.get(key, [])

    def uses_of(self, file: str, name: str) -> list[Use]:
        key = f"{name}:{file}"
        if self.texts and key not in self.uses:
            self.uses[key] = _uses(self.texts.of(file), name)
        return self.uses.get(key, [])

    def to_json(self) -> dict[str, Any]:
        return {
            "lines": self.lines,
            "stores": {key: to_json(found) for key, found in self.stores.items() if found},
            "uses": {key: to_json(found) for key, found in self.uses.items() if found},
        }

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Sources":
        return from_json(cls, data | {"texts": None})


@functools.lru_cache(maxsize=64)
def _lines(text: str) -> list[str]:
    return text.split("\n")


@functools.lru_cache(maxsize=64)
def _tree(text: str) -> ast.Module:
    return parse(text)


@functools.lru_cache(maxsize=1024)
def _stores(text: str, name: str) -> list[Store]:
    is_implicit = name in (IN_PLACE, DEFAULTS, "grad", *CONTAINER_OF.values())
    is_spelled = name.removeprefix(MADE_BY).partition("*")[0] in text
    return find_stores(_tree(text), name) if is_implicit or is_spelled else []


@functools.lru_cache(maxsize=1024)
def _uses(text: str, name: str) -> list[Use]:
    return find_uses(_tree(text), name) if name in text else []
