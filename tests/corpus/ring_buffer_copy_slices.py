"""Undetached features are assigned into a preallocated ring buffer, and overwriting a slot only adds another CopySlices node."""
import itertools

import torch
from torch import nn

EXPECT = {
    "verdict": "leak",
    "holder": ["memory_bank"],
    "kind": "graph",
    "bytes_per_step": 270336,
}

memory_bank = None


def setup():
    global memory_bank
    lift, project = nn.Linear(16, 512), nn.Linear(512, 8)
    memory_bank = torch.zeros(3, 128, 8)
    ticks = itertools.count()

    def step():
        hidden = torch.relu(lift(torch.randn(128, 16)))  # origin
        memory_bank[next(ticks) % 3] = project(hidden)  # kept

    return step


def release():
    memory_bank.detach_()
