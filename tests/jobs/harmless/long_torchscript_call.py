"""A TorchScript call lasts over half a second, and changes a list attribute all the while."""

import warnings

import torch

warnings.simplefilter("ignore")


class Stream(torch.nn.Module):
    window: list[torch.Tensor]

    def __init__(self):
        super().__init__()
        self.w = torch.nn.Parameter(torch.ones(64))
        self.window = []

    def forward(self, x, n: int):
        for i in range(n):
            self.window.append((x * self.w).sin())
            if len(self.window) > 1000:
                self.window.clear()
        return x


m = torch.jit._script.script(Stream())
kept = []
for request in range(6):
    m(torch.ones(64), 300_000)
    kept.append(torch.ones(1 << 20))
print("done")
