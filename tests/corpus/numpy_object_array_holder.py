"""Attached priorities are stored in a NumPy object array, which does not report its contents to the garbage collector."""
import itertools

import numpy as np
import torch
from torch import nn

EXPECT = {
    "verdict": "leak",
    "holder": ["priority_slots"],
    "kind": "graph",
    "bytes_per_step": 270340,
}

priority_slots = np.empty(10_000, dtype=object)


def setup():
    net = nn.Linear(16, 512)
    ticks = itertools.count()

    def step():
        error = torch.tanh(net(torch.randn(128, 16))).mean()  # origin
        priority_slots[next(ticks)] = {"error": error}  # kept

    return step


def release():
    priority_slots.fill(None)
