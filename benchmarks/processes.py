"""Runs functions in a process of their own, without paying for `import torch` each time."""

import multiprocessing
import os
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

from graphtrace.supervisor import machine

LONGEST_CALL_SECONDS = 900
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["torch", "torch._dynamo", "graphtrace.leaks"])


class Worker:
    def __enter__(self) -> "Worker":
        self._pipe, theirs = _context.Pipe()
        self._process = _context.Process(target=_serve, args=(theirs,))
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


def in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with Worker() as worker:
        return worker.call(function, *arguments)


def _serve(pipe: Connection) -> None:
    import torch

    torch.manual_seed(0)
    torch.set_num_threads(1)
    while True:
        function, arguments = pipe.recv()
        try:
            pipe.send((True, function(*arguments)))
        except BaseException:
            pipe.send((False, traceback.format_exc()))


def resident_bytes() -> int:
    pages = machine.pages(os.getpid())
    assert pages
    return sum(pages.resident)
