"""%load_ext graphtrace"""

import contextlib
import weakref
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from IPython.core.error import UsageError
from IPython.display import display

from graphtrace.errors import GraphtraceError
from graphtrace.growth.ignore import Ignore
from graphtrace.inspection import Snapshot, snapshot
from graphtrace.leaks import find_leaks
from graphtrace.model.settings import ignore_rules
from graphtrace.profiling import profile
from graphtrace.reports.finding import Finding
from graphtrace.runtime import errors, tracing
from graphtrace.runtime.capture import capture


@dataclass
class Model:
    """What is needed to answer for a model after its name is deleted. It keeps nothing alive."""

    module: "weakref.ref[torch.nn.Module]"
    storages: "list[weakref.ref[torch.UntypedStorage]]"  # torch refuses to swap a tensor with one

    @classmethod
    def of(cls, module: torch.nn.Module) -> "Model":
        storages = []
        for tensor in (*module.parameters(), *module.buffers()):
            with contextlib.suppress(RuntimeError, ValueError):  # sparse or lazy
                storages.append(weakref.ref(tensor.untyped_storage()))
        return cls(weakref.ref(module), storages)


class Magic:
    def __init__(self, shell: Any) -> None:
        self._shell = weakref.proxy(shell)  # or paths to what IPython keeps would start here
        self._models: dict[str, Model] = {}

    def before_cell(self, cell: Any) -> None:
        """Notes the models that the cell may be about to delete."""
        source = cell.raw_cell or ""
        for name, value in list(self._shell.user_ns.items()):
            if issubclass(type(value), torch.nn.Module) and name in source:
                self._models[name] = Model.of(value)

    def run(self, line: str, cell: str | None = None) -> None:
        """%graphtrace shows what holds memory now, and %graphtrace why X what keeps X alive.

        %%graphtrace runs a cell and shows what it kept. After it, `leaks` makes the cell
        find_leaks' step, and `profile` profile's.
        """
        if cell is not None:
            display(self._of_cell(line.strip(), cell))
            return
        match line.split(maxsplit=1):
            case []:
                display(snapshot())
            case ["why", expression]:
                display(self._why(expression.strip()))
            case _:
                raise UsageError(f"%graphtrace takes 'why NAME' or nothing, not {line!r}")

    def _of_cell(self, mode: str, cell: str) -> object:
        shell = self._shell
        source = "\n" + shell.transform_cell(cell)  # the magic is the cell's first line
        number = len(shell.history_manager.input_hist_parsed) - 1
        code = shell.compile(source, shell.compile.cache(source, number, source), "exec")

        def step() -> None:
            exec(code, shell.user_global_ns, shell.user_ns)

        match mode:
            case "":
                before = snapshot()
                try:
                    step()
                except BaseException as error:
                    if errors.is_out_of_memory(error):
                        now = Snapshot(capture(error=error))
                        display(now.compare(before, Ignore(ignore_rules()), error))
                    raise
                return snapshot().diff(before)
            case "leaks":
                return find_leaks(step)
            case "profile":
                return profile(step)
        raise UsageError(f"%%graphtrace takes 'leaks', 'profile' or nothing, not {mode!r}")

    def _why(self, expression: str) -> object:
        now, model = snapshot(), self._models.get(expression)
        try:
            if not model or self._shell.user_ns.get(expression) is not None:
                return now.why(self._shell.ev(expression))
        except (NameError, SyntaxError, TypeError, GraphtraceError) as error:
            raise UsageError(f"%graphtrace why {expression}: {error}") from None
        if model.module() is not None:
            return now.why(model.module())
        left = [id(each()) for each in model.storages if each() is not None]
        vertices = np.flatnonzero(np.isin(now.diagnosis.heap.vertices.address, left))
        if not len(vertices):
            return _Text(f"Nothing keeps {expression}: its weights have been freed.")
        return Finding.of(now.diagnosis.why_all(vertices))


class _Text(str):
    __repr__ = str.__str__


def load_ipython_extension(shell: Any) -> None:
    """Starts tracing, so that later cells' tensors have lines, and adds the %graphtrace magic."""
    tracing.start()
    magic = Magic(shell)
    shell.events.register("pre_run_cell", magic.before_cell)
    shell.register_magic_function(magic.run, "line_cell", "graphtrace")
