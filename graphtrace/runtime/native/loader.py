"""Loads the extension, building it first if the cache has none for this torch."""

import _thread
import collections
import functools
import importlib.util
import os
import queue
import site
import sys
import sysconfig
import threading
from pathlib import Path
from typing import TYPE_CHECKING, cast

from graphtrace.errors import BuildError
from graphtrace.model.authors import Author
from graphtrace.runtime.native import build, target

if TYPE_CHECKING:
    from graphtrace.runtime.native.extension import Extension

_loaded: "Extension | None" = None
_loading = threading.RLock()


def extension() -> "Extension":
    global _loaded
    if _loaded is None:
        # Before the lock: under `graphtrace run`, importing torch comes back here.
        wanted = target.current()
        with _loading:
            _loaded = _loaded or _load(build.ensure_built(wanted))
    return _loaded


def _load(library: Path) -> "Extension":
    import numpy
    import torch

    spec = importlib.util.spec_from_file_location("graphtrace.runtime.native.extension", library)
    assert spec and spec.loader
    try:
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    except ImportError as error:
        raise BuildError(f"cannot load {library} ({error}): delete it to build it again") from error
    native = cast("Extension", module)
    handles = ("ScriptObject", "ModuleDict", "ParameterDict", "BufferDict")
    native.configure(
        {
            "tensor": torch._C.TensorBase,
            "parameter": torch.nn.Parameter,
            "storage": torch._C.StorageBase,
            "context": torch._C._FunctionBase,
            "module": torch.nn.Module,
            "array": numpy.ndarray,
            "deque": collections.deque,
            "lru_cache": functools._lru_cache_wrapper,
            "local": _thread._local,
            "optimizer": torch.optim.Optimizer,
            "saved_tensor": torch._C._autograd.SavedTensor,
            "queue": queue.Queue,
            "profiler": torch.autograd.profiler.profile,
            "work": getattr(torch.distributed, "Work", None),
        },
        [getattr(torch._C, name) for name in handles],
        torch.nn.Module._wrapped_call_impl.__code__,
        author_rules(),
        # The native stack gives the C++ struct, add_Tensor, where RecordFunction gives aten::add.
        {
            name.removeprefix("aten::").replace(".", "_"): name.partition(".")[0]
            for name in torch._C._dispatch_get_all_op_names()
            if name.startswith("aten::")
        },
    )
    storage = torch.UntypedStorage(2)
    native.learn_storage_slices(storage, storage[:1])
    return native


@functools.cache
def author_rules() -> list[tuple[str, int]]:
    """File name prefixes, longest first. A file that matches none is the user's."""
    import torch

    libraries = [*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("scripts")]
    libraries += [entry for entry in sys.path if entry.endswith(("site-packages", "dist-packages"))]
    folders = dict.fromkeys(libraries, Author.LIBRARY)
    folders[sysconfig.get_path("stdlib")] = Author.RUNTIME
    folders[os.path.dirname(torch.__file__)] = Author.RUNTIME
    folders[str(Path(__file__).parents[2])] = Author.OURSELVES
    rules = [(os.path.join(folder, ""), int(author)) for folder, author in folders.items()]
    rules += [(prefix, int(Author.RUNTIME)) for prefix in ("<frozen ", "<eval_with_key>")]
    if any("from multiprocessing." in each for each in sys.orig_argv):  # how it starts a child
        rules.append(("<string>", int(Author.RUNTIME)))
    return sorted(rules, key=lambda rule: -len(rule[0]))
