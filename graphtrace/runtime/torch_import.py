"""Runs code when the program imports torch, and no sooner: programs set CUDA_VISIBLE_DEVICES first.

The start-up hook loads this file in every Python of a job, so it imports nothing new.
"""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType


def around_torch_import(before: Callable[[], None], after: Callable[[], None]) -> None:
    if "torch" in sys.modules:
        before()
        after()
    else:
        sys.meta_path.insert(0, _Finder(before, after))


class _Finder:
    def __init__(self, before: Callable[[], None], after: Callable[[], None]) -> None:
        self._before, self._after, self._is_searching = before, after, False

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != "torch" or self._is_searching:
            return None
        from importlib.util import find_spec

        self._is_searching = True
        try:
            spec = find_spec(name)
        finally:
            self._is_searching = False
        if spec and (loader := spec.loader):
            load = loader.exec_module

            def load_between(module: ModuleType) -> None:
                del loader.exec_module
                self._before()
                load(module)
                if self in sys.meta_path:
                    sys.meta_path.remove(self)
                self._after()

            loader.exec_module = load_between  # type: ignore[method-assign]
        return spec
