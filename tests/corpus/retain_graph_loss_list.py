"""Every backward uses retain_graph=True, so a list of losses keeps all saved activations."""
import torch
from torch import nn

EXPECT = {
    "verdict": "leak",
    "holder": ["task_losses"],
    "kind": "graph",
    "bytes_per_step": 271368,
}

task_losses = []


def setup():
    trunk, head = nn.Linear(16, 512), nn.Linear(512, 2)

    def step():
        trunk.zero_grad()
        head.zero_grad()
        shared = torch.relu(trunk(torch.randn(128, 16)))  # origin
        for loss in head(shared).square().mean(0):
            loss.backward(retain_graph=True)
            task_losses.append(loss)  # kept

    return step


def release():
    task_losses.clear()
