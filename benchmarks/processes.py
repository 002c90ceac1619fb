"""Runs functions in a process of their own, without paying for `import torch` each time."""

import contextlib
import multiprocessing
import operator
import os
import subprocess
import sys
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from graphtrace.supervisor import machine

LONGEST_CALL_SECONDS = 900
PRELOADED = ["torch", "torch._dynamo", "graphtrace.leaks"]
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(PRELOADED)


class Worker:
    def __enter__(self) -> "Worker":
        self._pipe, theirs = _context.Pipe()
        self._process = _context.Process(target=_start, args=(theirs,))
        self._process.start()
        theirs.close()
        return self

    def __exit__(self, *_: object) -> None:
        self._process.kill()
        self._process.join()

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        self._pipe.send((function, arguments))
        if not self._pipe.poll(LONGEST_CALL_SECONDS):
            raise TimeoutError(f"{function.__name__} took over {LONGEST_CALL_SECONDS} s")
        try:
            succeeded, result = self._pipe.recv()
        except EOFError:
            self._process.join()
            raise RuntimeError(f"the process died with code {self._process.exitcode}") from None
        if not succeeded:
            raise RuntimeError(result)
        return result


class Zygote:
    """Like in_new_process(), from a process that started with another environment."""

    def __init__(self, environment: dict[str, str], modules: list[str]) -> None:
        ours, theirs = _context.Pipe()
        code = f"from {__name__} import _spawn; _spawn({theirs.fileno()}, {modules})"
        self._pipe, self._process = (
            ours,
            subprocess.Popen(
                [sys.executable, "-c", code],
                cwd=Path(__file__).parents[1],
                env=os.environ | environment | {"OMP_NUM_THREADS": "1"},
                pass_fds=[theirs.fileno()],
            ),
        )
        theirs.close()

    def __enter__(self) -> "Zygote":
        return self

    def __exit__(self, *_: object) -> None:
        self._pipe.close()
        self._process.wait()

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        self._pipe.send((function, arguments))
        succeeded, result = self._pipe.recv()
        if not succeeded:
            raise RuntimeError(result)
        return result


def _spawn(file: int, modules: list[str]) -> None:
    _context.set_forkserver_preload([*PRELOADED, *modules])
    with contextlib.suppress(EOFError):
        _serve(Connection(file), in_new_process)


def in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with Worker() as worker:
        return worker.call(function, *arguments)


def _start(pipe: Connection) -> None:
    import torch

    torch.manual_seed(0)
    torch.set_num_threads(1)
    _serve(pipe, operator.call)


def _serve(pipe: Connection, call: Callable[..., Any]) -> None:
    while True:
        function, arguments = pipe.recv()
        try:
            pipe.send((True, call(function, *arguments)))
        except BaseException:
            pipe.send((False, traceback.format_exc()))


def resident_bytes() -> int:
    pages = machine.pages(os.getpid())
    assert pages
    return sum(pages.resident)
