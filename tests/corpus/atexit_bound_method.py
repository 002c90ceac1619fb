"""Every engine registers its bound close method with atexit, whose C-level table keeps the engine for the life of the process."""
import atexit
import weakref

import torch

EXPECT = {
    "verdict": "leak",
    "holder": ["workspace"],
    "kind": "tensor",
    "bytes_per_step": 262144,
}

engines = weakref.WeakSet()  # holds nothing strongly; only lets release() find the objects


class Engine:
    def __init__(self):
        self.workspace = torch.zeros(256, 256)  # origin
        atexit.register(self.close)  # kept
        engines.add(self)

    def close(self):
        self.workspace = None


def setup():
    def step():
        Engine().workspace.sum().item()

    return step


def release():
    for engine in list(engines):
        atexit.unregister(engine.close)
