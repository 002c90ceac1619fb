"""A TorchScript module keeps undetached state in an attribute that lives in a C++ object slot rather than a Python __dict__."""
import warnings

import torch
from torch import nn

EXPECT = {
    "verdict": "leak",
    "holder": ["scripted", "carry"],
    "kind": "graph",
    "bytes_per_step": 270336,
}

scripted = None


class Smoother(nn.Module):
    def __init__(self):
        super().__init__()
        self.carry = torch.zeros(())

    def forward(self, score):
        self.carry = 0.5 * self.carry + score  # kept
        return self.carry


def setup():
    global scripted
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        scripted = torch.jit._script.script(Smoother())
    net = nn.Linear(16, 512)

    def step():
        score = torch.tanh(net(torch.randn(128, 16))).mean()  # origin
        scripted(score)

    return step


def release():
    scripted.carry = scripted.carry.detach()
