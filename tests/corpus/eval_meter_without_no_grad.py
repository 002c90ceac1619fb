"""Validation calls model.eval() but not no_grad, and an averaging meter sums losses that are never backpropagated."""
import torch
from torch import nn

EXPECT = {
    "verdict": "leak",
    "holder": ["val_meter", "weighted_sum"],
    "kind": "graph",
    "bytes_per_step": 273420,
}

val_meter = None


class Meter:
    def __init__(self):
        self.weighted_sum, self.count = 0.0, 0

    def add(self, value, n):
        self.weighted_sum = self.weighted_sum + value * n  # kept
        self.count += n


def setup():
    global val_meter
    val_meter = Meter()
    net = nn.Sequential(nn.Linear(16, 512), nn.ReLU(), nn.Linear(512, 4)).eval()

    def step():
        logits = net(torch.randn(128, 16))  # origin
        val_meter.add(nn.functional.cross_entropy(logits, torch.randint(4, (128,))), 128)

    return step


def release():
    val_meter.weighted_sum = val_meter.weighted_sum.item()
