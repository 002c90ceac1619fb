"""Runs a function in a process of its own, without paying for `import torch` each time."""

import multiprocessing
import os
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["torch", "torch._dynamo", "graphtrace.leaks"])


def in_new_process(function: Callable[..., Any], *arguments: Any, timeout: float = 600) -> Any:
    receiver, sender = _context.Pipe(duplex=False)
    child = _context.Process(target=_serve, args=(sender, function, arguments))
    child.start()
    sender.close()
    try:
        if not receiver.poll(timeout):
            raise TimeoutError(f"{function.__name__} took over {timeout} s")
        succeeded, result = receiver.recv()
    except EOFError:
        child.join()
        raise RuntimeError(f"{function.__name__} died with exit code {child.exitcode}") from None
    finally:
        child.kill()
        child.join()
    if not succeeded:
        raise RuntimeError(result)
    return result


def _serve(sender: Connection, function: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
    import torch

    torch.manual_seed(0)
    torch.set_num_threads(1)
    try:
        sender.send((True, function(*arguments)))
    except BaseException:
        sender.send((False, traceback.format_exc()))
    os._exit(0)
