"""Runs a script or a module as `python` would."""

import builtins
import importlib.machinery
import os
import pkgutil
import runpy
import sys
import threading
import types
from collections.abc import Callable

from graphtrace.runtime.torch_import import around_torch_import


def execute(
    words: list[str], is_module: bool, on_torch: Callable[[], None]
) -> BaseException | None:
    """Returns what the program raised, already shown as Python shows it.

    `on_torch` runs as soon as the program has imported torch, and no sooner: programs set
    CUDA_VISIBLE_DEVICES and the like first.
    """
    source = None
    if not is_module and pkgutil.get_importer(words[0]) is None:
        with open(words[0], "rb") as file:
            source = file.read()

    _keep_alive.append(sys.modules["__main__"])
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    vars(main).update(__builtins__=builtins)
    if sys.version_info < (3, 14):
        main.__annotations__ = {}
    sys.argv[:] = ["-m", *words[1:]] if is_module else words
    path = os.path.join(os.getcwd(), words[0])
    if not sys.flags.safe_path:
        sys.path[0] = (
            os.getcwd()
            if is_module
            else path
            if source is None
            else os.path.dirname(os.path.realpath(path))
        )
    around_torch_import(lambda: None, on_torch)

    error = None
    try:
        if source is None:
            runpy._run_module_as_main(words[0] if is_module else "__main__", is_module)  # type: ignore[attr-defined]
        else:
            loader = importlib.machinery.SourceFileLoader("__main__", path)
            vars(main).update(__file__=path, __loader__=loader)
            if sys.version_info < (3, 15):
                vars(main).update(__cached__=None)
            exec(compile(source, path, "exec", dont_inherit=True), vars(main))
    except BaseException as raised:
        error = raised.with_traceback(raised.__traceback__ and raised.__traceback__.tb_next)
    if error is not None and not isinstance(error, SystemExit):
        sys.excepthook(type(error), error, error.__traceback__)
    if not isinstance(error, KeyboardInterrupt):
        try:
            threading._shutdown()  # type: ignore[attr-defined]  # the program's threads are part of it
        except KeyboardInterrupt as raised:
            error = raised
    return error


def exit_status(error: BaseException | None) -> int:
    """Or raises, where only the interpreter can exit in the same way."""
    if isinstance(error, KeyboardInterrupt):
        sys.excepthook = lambda *_: None  # already shown; Python then dies by SIGINT
    if isinstance(error, SystemExit | KeyboardInterrupt):
        raise error
    return int(error is not None)


_keep_alive: list[types.ModuleType] = []
