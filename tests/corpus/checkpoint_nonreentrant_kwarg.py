"""Scores from a non-reentrant checkpoint are kept without backward, and a keyword tensor stays alive behind the checkpoint's saved-tensor hooks rather than as a saved tensor."""
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

EXPECT = {
    "verdict": "leak",
    "holder": ["val_scores"],
    "kind": "graph",
    "bytes_per_step": 275396,
}

val_scores = []


def attend(x, *, bias):
    return (x @ x.T + bias).softmax(-1) @ x


def setup():
    net = nn.Linear(4, 4)

    def step():
        bias = torch.randn(256, 256)  # origin
        val_scores.append(checkpoint(attend, net(torch.randn(256, 4)), bias=bias, use_reentrant=False).mean())  # kept

    return step


def release():
    val_scores.clear()
