"""Predictions are copied with .to() and .clone() in the belief that a copy is independent, but both are differentiable and keep the source graph."""
import torch
from torch import nn

EXPECT = {
    "verdict": "leak",
    "holder": ["offloaded"],
    "kind": "graph",
    "bytes_per_step": 270848,
}

offloaded = []


def setup():
    lift, head = nn.Linear(16, 512), nn.Linear(512, 2)

    def step():
        hidden = torch.relu(lift(torch.randn(128, 16)))  # origin
        offloaded.append(head(hidden).to("cpu", torch.float16).clone())  # kept

    return step


def release():
    offloaded[:] = [t.detach() for t in offloaded]
