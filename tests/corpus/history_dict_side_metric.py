"""A diagnostic that is not part of the loss is logged as a tensor, so backward never frees its branch, while the neighbouring key logs a harmless float."""
import collections

import torch
from torch import nn

EXPECT = {
    "verdict": "leak",
    "holder": ["history", "saturation"],
    "kind": "graph",
    "bytes_per_step": 262148,
}

history = collections.defaultdict(list)


def setup():
    net = nn.Linear(16, 512)

    def step():
        net.zero_grad()
        pre = net(torch.randn(128, 16))
        loss = pre.square().mean()
        saturation = torch.sigmoid(pre).mean()  # origin
        loss.backward()
        history["loss"].append(loss.item())
        history["saturation"].append(saturation)  # kept

    return step


def release():
    history["saturation"].clear()
