"""A new gradient hook closing over a fresh mask is registered on the same parameter every step."""
import torch
from torch import nn

EXPECT = {
    "verdict": "leak",
    "holder": ["layer", "keep_mask"],
    "kind": "tensor",
    "bytes_per_step": 262144,
}

layer = None


def setup():
    global layer
    layer = nn.Linear(256, 256, bias=False)

    def step():
        keep_mask = torch.empty(256, 256).bernoulli_(0.99)  # origin
        layer.weight.register_hook(lambda grad: grad * keep_mask)  # kept
        layer.zero_grad()
        layer(torch.randn(4, 256)).sum().backward()

    return step


def release():
    layer.weight._backward_hooks.clear()
