"""A moving average of an undetached score lives in a closure cell and has no global or attribute name."""
import torch
from torch import nn

EXPECT = {
    "verdict": "leak",
    "holder": ["trend"],
    "kind": "graph",
    "bytes_per_step": 270352,
}

reset = None


def setup():
    global reset
    net = nn.Linear(16, 512)
    trend = torch.zeros(())

    def step():
        nonlocal trend
        score = torch.tanh(net(torch.randn(128, 16))).mean()  # origin
        trend = 0.95 * trend + 0.05 * score  # kept

    def reset():
        nonlocal trend
        trend = trend.detach()

    return step


def release():
    reset()
