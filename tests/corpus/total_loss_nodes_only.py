"""The loss is added to a running total after backward, so saved activations are freed but every step's graph nodes stay in host memory."""
import torch
from torch import nn

EXPECT = {
    "verdict": "leak",
    "holder": ["total_loss"],
    "kind": "graph",
    "bytes_per_step": 0,
}

total_loss = 0.0


def setup():
    net = nn.Sequential(*[m for _ in range(8) for m in (nn.Linear(16, 16), nn.Tanh())])
    opt = torch.optim.SGD(net.parameters(), lr=1e-2)

    def step():
        global total_loss
        opt.zero_grad()
        loss = net(torch.randn(8, 16)).square().mean()  # origin
        loss.backward()
        opt.step()
        total_loss += loss  # kept

    return step


def release():
    global total_loss
    total_loss = total_loss.item()
