"""graphtrace names the variable that keeps PyTorch memory alive."""

import importlib
from typing import TYPE_CHECKING, Any

from graphtrace.errors import (
    BuildError,
    FileFormatError,
    FitError,
    GraphtraceError,
    UnknownPathError,
)

if TYPE_CHECKING:
    from graphtrace.fitting import fit
    from graphtrace.inspection import Snapshot, load, snapshot
    from graphtrace.leaks import find_leaks, find_leaks_async
    from graphtrace.profiling import profile
    from graphtrace.reports.finding import Finding
    from graphtrace.reports.fit import Fit
    from graphtrace.reports.profile import Profile
    from graphtrace.reports.report import Report
    from graphtrace.runtime.capture import tag
    from graphtrace.runtime.tracing import start, step, stop, trace
    from graphtrace.snapshots.sites import Tag
    from graphtrace.watching import Watcher, watch

__version__ = "0.1.0"
__all__ = [
    "BuildError",
    "FileFormatError",
    "Finding",
    "Fit",
    "FitError",
    "GraphtraceError",
    "Profile",
    "Report",
    "Snapshot",
    "Tag",
    "UnknownPathError",
    "Watcher",
    "find_leaks",
    "find_leaks_async",
    "fit",
    "load",
    "profile",
    "snapshot",
    "start",
    "step",
    "stop",
    "tag",
    "trace",
    "watch",
]

# Imported on first use, so that `import graphtrace` loads neither torch nor NumPy.
_MODULES = {
    "reports.finding": ("Finding",),
    "fitting": ("fit",),
    "reports.fit": ("Fit",),
    "inspection": ("Snapshot", "load", "snapshot"),
    "integrations.ipython": ("load_ipython_extension",),
    "leaks": ("find_leaks", "find_leaks_async"),
    "runtime.tracing": ("start", "step", "stop", "trace"),
    "runtime.capture": ("tag",),
    "profiling": ("profile",),
    "reports.profile": ("Profile",),
    "reports.report": ("Report",),
    "snapshots.sites": ("Tag",),
    "watching": ("Watcher", "watch"),
}


def __getattr__(name: str) -> Any:
    for module, names in _MODULES.items():
        if name in names:
            imported = importlib.import_module(f"graphtrace.{module}")
            globals().update({each: getattr(imported, each) for each in names})
            return globals()[name]
    raise AttributeError(f"module 'graphtrace' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
