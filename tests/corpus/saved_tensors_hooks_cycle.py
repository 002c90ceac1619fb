"""A pack hook wraps the saved tensor without detaching it, so an op that saves its own output owns itself whenever backward is skipped."""
import weakref

import torch
from torch import nn

EXPECT = {
    "verdict": "leak",
    "holder": ["payload"],
    "kind": "cycle",
    "bytes_per_step": 270336,
}

boxes = weakref.WeakSet()  # holds nothing strongly; only lets release() find the objects


class Box:
    def __init__(self, tensor):
        self.payload = tensor  # kept
        boxes.add(self)


def setup():
    net = nn.Linear(16, 512)

    def step():
        with torch.autograd.graph.saved_tensors_hooks(Box, lambda box: box.payload):
            hidden = torch.tanh(net(torch.randn(128, 16)))  # origin
        hidden.mean().item()

    return step


def release():
    for box in list(boxes):
        box.payload = None
