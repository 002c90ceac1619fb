"""A new per-sample latent is added to one long-lived optimizer each step, and old groups, gradients and momentum are never removed."""
import torch

EXPECT = {
    "verdict": "leak",
    "holder": ["optimizer"],
    "kind": "tensor",
    "bytes_per_step": 262144,
}

optimizer = None


def setup():
    global optimizer
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=0.1, momentum=0.9)

    def step():
        latent = torch.randn(128, 256, requires_grad=True)  # origin
        optimizer.add_param_group({"params": [latent]})  # kept
        latent.square().mean().backward()
        optimizer.step()  # origin
        optimizer.zero_grad()

    return step


def release():
    for group in optimizer.param_groups[1:]:
        optimizer.state.pop(group["params"][0])
    del optimizer.param_groups[1:]
