"""First on a watched job's PYTHONPATH, so that each of its Python processes attaches itself.

Any Python may run this, so it keeps to old syntax. It then loads the sitecustomize that it hides.
"""

import os
import sys

HERE = os.path.dirname(os.path.abspath(__file__))
PACKAGE = os.path.dirname(os.path.dirname(HERE))


def call(name):  # type: (str) -> None
    """With this very graphtrace, which the process's own environment may not have."""
    import importlib
    import importlib.util

    if "graphtrace" not in sys.modules:
        spec = importlib.util.spec_from_file_location("graphtrace", PACKAGE + "/__init__.py")
        assert spec and spec.loader
        sys.modules["graphtrace"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules["graphtrace"])
    if sys.modules["graphtrace"].__file__ == PACKAGE + "/__init__.py":
        getattr(importlib.import_module("graphtrace.runtime.attach"), name)()


def wait_for_torch():  # type: () -> None
    path = os.path.join(PACKAGE, "runtime", "torch_import.py")
    names = {"__name__": "graphtrace_torch_import", "__file__": path}  # type: dict[str, object]
    with open(path, "rb") as file:
        exec(compile(file.read(), path, "exec"), names)
    around = names["around_torch_import"]
    assert callable(around)
    around(lambda: call("announce"), lambda: call("attach_to_inherited"))


def load_hidden():  # type: () -> None
    ours = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if getattr(error, "name", __name__) != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, ours)


sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != HERE]
if sys.version_info[:2] >= (3, 11):  # noqa: UP036
    wait_for_torch()
load_hidden()
