"""A gradient penalty is taken with backward(create_graph=True) and .grad is never reset, so although the suspicious hook list is emptied, each parameter's .grad chains every step's graph."""
import warnings

import torch
from torch import nn

EXPECT = {
    "verdict": "leak",
    "holder": ["model", "grad"],
    "kind": "graph",
    "bytes_per_step": 265216,
}

model = None
captured = []


def setup():
    global model
    warnings.filterwarnings("ignore", message=".*create_graph=True.*")
    warnings.filterwarnings("ignore", message=".*[Ff]ull backward hook.*")
    model = nn.ModuleDict({"table": nn.Embedding(20, 256), "scorer": nn.Linear(256, 1)})

    def step():
        handle = model["table"].register_full_backward_hook(lambda mod, gin, gout: captured.append(gout[0]))
        vectors = model["table"](torch.randint(20, (256,)))  # origin
        model["scorer"](vectors).square().mean().backward(create_graph=True)  # kept
        handle.remove()
        captured[0].abs().sum().backward()
        captured.clear()

    return step


def release():
    for parameter in model.parameters():
        parameter.grad = None
