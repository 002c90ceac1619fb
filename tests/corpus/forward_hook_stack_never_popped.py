"""A forward hook pushes layer inputs for a backward pass to pop, but no_grad passes never run backward."""
import torch
from torch import nn

EXPECT = {
    "verdict": "leak",
    "holder": ["model", "stashed_inputs"],
    "kind": "tensor",
    "bytes_per_step": 262144,
}

model = None


def stash(module, args, output):
    module.stashed_inputs.append(args[0].detach())  # kept


def setup():
    global model
    model = nn.Sequential(nn.Linear(16, 512), nn.ReLU(), nn.Linear(512, 4))
    model[2].stashed_inputs = []
    model[2].register_forward_hook(stash)

    def step():
        with torch.no_grad():
            model(torch.randn(128, 16))  # origin

    return step


def release():
    model[2].stashed_inputs.clear()
