"""A hand-written normalisation layer updates a registered buffer from activations that require grad, in an otherwise correct training loop."""
import torch
from torch import nn

EXPECT = {
    "verdict": "leak",
    "holder": ["model", "running_var"],
    "kind": "graph",
    "bytes_per_step": 262160,
}

model = None


class ScaleNorm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.register_buffer("running_var", torch.ones(width))

    def forward(self, x):
        self.running_var = 0.9 * self.running_var + 0.1 * x.var(0)  # kept
        return x * self.running_var.detach().rsqrt()


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.lift, self.norm, self.head = nn.Linear(16, 512), ScaleNorm(512), nn.Linear(512, 1)

    def forward(self, x):
        x = self.lift(x)  # origin
        return self.head(self.norm(x))


def setup():
    global model
    model = Net()
    opt = torch.optim.SGD(model.parameters(), lr=1e-3)

    def step():
        opt.zero_grad()
        model(torch.randn(128, 16)).square().mean().backward()
        opt.step()

    return step


def release():
    model.norm.running_var = model.norm.running_var.detach()
