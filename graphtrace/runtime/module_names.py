"""Names a module from its address. The hot path has no GIL, so it records nothing more."""

import weakref
from collections.abc import Iterator
from typing import Any

import torch

from graphtrace.runtime.native.loader import extension

# By id(): the module, the module at the top of its tree, and its path from there.
_known: dict[int, tuple[weakref.ref[Any], weakref.ref[Any], str]] = {}
_INSTANCE_DICT = vars(torch.nn.Module)["__dict__"]


def module_path(address: int, type_address: int, scanned: list[bool]) -> str | None:
    """As named_modules() spells it; None for a dead module, and "" for the top one.

    `scanned` is shared by the calls of one batch, so that they search the heap once at most.
    """
    if not _is_current(address) and not scanned:
        scanned.append(True)
        remember(extension().live_instances((torch.nn.Module,)))
    module, _, path = _known.get(address, (lambda: None, None, ""))
    return path if id(type(module())) == type_address else None


def remember(modules: list[torch.nn.Module]) -> None:
    nested = {id(child) for module in modules for _, child in _children(module)}
    trees = [(top, list(_descendants(top))) for top in modules if id(top) not in nested]
    _known.clear()
    for top, tree in sorted(trees, key=lambda each: len(each[1])):  # the largest tree's name wins
        for path, module in tree:
            _known[id(module)] = weakref.ref(module), weakref.ref(top), path


def _is_current(address: int) -> bool:
    if address not in _known:
        return False
    module, top, path = _known[address]
    found = top()
    for name in filter(None, path.split(".")):
        found = found if found is None else dict(_children(found)).get(name)
    return bool(path) and found is not None and found is module()


def _children(module: Any) -> list[tuple[str, Any]]:
    """Past __getattr__ and __getattribute__, which are the user's code."""
    children = _INSTANCE_DICT.__get__(module).get("_modules")
    items = dict.items(children) if issubclass(type(children), dict) else ()
    return [(name, child) for name, child in items if issubclass(type(child), torch.nn.Module)]


def _descendants(top: Any) -> Iterator[tuple[str, Any]]:
    pending, seen = [("", top)], set()
    while pending:
        path, module = pending.pop()
        if id(module) not in seen:
            seen.add(id(module))
            yield path, module
            prefix = f"{path}." if path else ""
            pending += [(prefix + name, child) for name, child in reversed(_children(module))]
