"""The parts of the user's source that a report quotes or reasons about."""

import ast
import dataclasses
import functools
import linecache
import warnings
from dataclasses import dataclass, field
from typing import Any

from graphtrace.source.statements import CONTAINER_OF, DEFAULTS, IN_PLACE, Store, find_stores

LONGEST_LINE = 240


@dataclass
class Sources:
    """Reads files on demand, and remembers the answers: those are what a snapshot file keeps."""

    readable: bool = False
    lines: dict[str, str] = field(default_factory=dict)
    stores: dict[str, list[Store]] = field(default_factory=dict)

    def line(self, file: str, number: int) -> str:
        key = f"{number}:{file}"
        if self.readable and key not in self.lines:
            self.lines[key] = linecache.getline(file, number).strip()[:LONGEST_LINE]
        return self.lines.get(key, "")

    def stores_to(self, file: str, name: str) -> list[Store]:
        key = f"{name}:{file}"
        if self.readable and key not in self.stores:
            self.stores[key] = _stores("".join(linecache.getlines(file)), name)
        return self.stores.get(key, [])

    def to_json(self) -> dict[str, Any]:
        stores = {
            k: list(map(dataclasses.asdict, found)) for k, found in self.stores.items() if found
        }
        return {"lines": self.lines, "stores": stores}

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Sources":
        stores = {key: [Store(**each) for each in found] for key, found in data["stores"].items()}
        return cls(False, dict(data["lines"]), stores)


@functools.lru_cache(maxsize=256)
def _stores(text: str, name: str) -> list[Store]:
    is_implicit = name in (IN_PLACE, DEFAULTS, "grad", *CONTAINER_OF.values())
    if name.partition("*")[0] not in text and not is_implicit:
        return []
    try:
        with warnings.catch_warnings(action="ignore"):
            return find_stores(ast.parse(text), name)
    except (SyntaxError, ValueError, RecursionError):  # edited since, or a notebook's magics
        return []
