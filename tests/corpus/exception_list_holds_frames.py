"""Caught exceptions are collected for a later summary, and their tracebacks keep the failed forward frames and their locals."""
import torch
from torch import nn

EXPECT = {
    "verdict": "leak",
    "holder": ["failures", "encoded"],
    "kind": "graph",
    "bytes_per_step": 270848,
}

failures = []


def forward(net):
    encoded = torch.tanh(net(torch.randn(128, 16))).mean(1)  # origin
    return encoded + torch.zeros(7)


def setup():
    net = nn.Linear(16, 512)

    def step():
        try:
            forward(net)
        except RuntimeError as error:
            failures.append(error)  # kept

    return step


def release():
    for error in failures:
        error.__traceback__ = None
