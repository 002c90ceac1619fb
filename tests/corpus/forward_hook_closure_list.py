"""A forward hook appends attached outputs to a list that exists only in the hook's closure."""
import weakref

import torch
from torch import nn

EXPECT = {
    "verdict": "leak",
    "holder": ["tapped"],
    "kind": "graph",
    "bytes_per_step": 272384,
}

hook_ref = None  # holds nothing strongly; only lets release() find the objects


def tap(layer):
    global hook_ref
    tapped = []

    def hook(module, args, output):
        tapped.append(output)  # kept

    layer.register_forward_hook(hook)
    hook_ref = weakref.ref(hook)


def setup():
    net = nn.Sequential(nn.Linear(16, 512), nn.ReLU(), nn.Linear(512, 4))
    tap(net[2])

    def step():
        net(torch.randn(128, 16)).argmax(1)  # origin

    return step


def release():
    hook_ref().__closure__[0].cell_contents.clear()
