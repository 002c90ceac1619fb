"""A custom Function keeps an intermediate as a ctx attribute, which backward does not free, so a list of already backpropagated losses pins it."""
import torch
from torch import nn

EXPECT = {
    "verdict": "leak",
    "holder": ["epoch_losses", "slope"],
    "kind": "graph",
    "bytes_per_step": 262148,
}

epoch_losses = []


class Sine(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.slope = x.cos()  # origin
        return x.sin()

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.slope


def setup():
    net = nn.Linear(16, 512)

    def step():
        net.zero_grad()
        loss = Sine.apply(net(torch.randn(128, 16))).square().mean()
        loss.backward()
        epoch_losses.append(loss)  # kept

    return step


def release():
    epoch_losses.clear()
