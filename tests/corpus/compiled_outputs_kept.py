"""Outputs of a torch.compile'd model are kept attached, and the activations are saved on one opaque compiled node."""
import torch
from torch import nn

EXPECT = {
    "verdict": "leak",
    "holder": ["previews"],
    "kind": "graph",
    "bytes_per_step": 271360,
}

previews = []


def setup():
    net = nn.Sequential(nn.Linear(16, 512), nn.Tanh(), nn.Linear(512, 2))
    compiled = torch.compile(net, backend="aot_eager")
    compiled(torch.randn(128, 16))

    def step():
        previews.append(compiled(torch.randn(128, 16)))  # kept, origin

    return step


def release():
    previews.clear()
