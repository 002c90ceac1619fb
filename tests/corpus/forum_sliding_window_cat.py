"""A fixed-size window is rebuilt by slicing and concatenating, so rows that fell out of it stay in its graph along with their inputs."""
import torch
from torch import nn

EXPECT = {
    "verdict": "leak",
    "holder": ["recent"],
    "kind": "graph",
    "bytes_per_step": 196608,
}

recent = None


def setup():
    global recent
    embed = nn.Linear(3 * 128 * 128, 8)
    recent = torch.zeros(4, 8)

    def step():
        global recent
        frame = torch.rand(1, 3, 128, 128)  # origin
        recent = torch.cat([recent[1:], embed(frame.flatten(1))])  # kept

    return step


def release():
    global recent
    recent = recent.detach()
