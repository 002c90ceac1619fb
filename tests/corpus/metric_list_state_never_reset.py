"""A metric submodule appends every batch's detached predictions to list state and is never reset."""
import torch
from torch import nn

EXPECT = {
    "verdict": "leak",
    "holder": ["system", "ranking_metric", "all_scores"],
    "kind": "tensor",
    "bytes_per_step": 262144,
}

system = None


class RankingMetric(nn.Module):
    def __init__(self):
        super().__init__()
        self.all_scores = []

    def forward(self, scores):
        self.all_scores.append(scores.detach())  # kept
        return scores.max().item()


class System(nn.Module):
    def __init__(self):
        super().__init__()
        self.net, self.ranking_metric = nn.Linear(16, 256), RankingMetric()

    def training_step(self, x):
        scores = torch.sigmoid(self.net(x))  # origin
        self.ranking_metric(scores)
        return scores.mean()


def setup():
    global system
    system = System()

    def step():
        system.zero_grad()
        system.training_step(torch.randn(256, 16)).backward()

    return step


def release():
    system.ranking_metric.all_scores.clear()
