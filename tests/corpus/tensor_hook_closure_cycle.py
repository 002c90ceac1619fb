"""A tensor's gradient hook closes over that same tensor, which makes a cycle that outlives backward and gc.collect()."""
import weakref

import torch
from torch import nn

EXPECT = {
    "verdict": "leak",
    "holder": ["activation"],
    "kind": "cycle",
    "bytes_per_step": 262144,
}

hook_refs = []  # holds nothing strongly; only lets release() find the objects


def setup():
    net = nn.Linear(16, 512)
    relevance = [0.0]

    def step():
        net.zero_grad()
        activation = net(torch.randn(128, 16))  # origin

        def record(grad):
            relevance[0] = (grad * activation).sum().item()

        activation.register_hook(record)  # kept
        hook_refs.append(weakref.ref(record))
        activation.square().mean().backward()

    return step


def release():
    for ref in hook_refs:
        hook = ref()
        if hook is not None:
            hook.__closure__[hook.__code__.co_freevars.index("activation")].cell_contents = None
