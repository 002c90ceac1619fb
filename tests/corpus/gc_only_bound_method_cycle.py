"""A module stores one of its own bound methods, so with automatic collection turned off every discarded module waits for gc.collect()."""
import gc

import torch
from torch import nn

EXPECT = {
    "verdict": "leak",
    "holder": ["table"],
    "kind": "cycle",
    "bytes_per_step": 262144,
}


class Lookup(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("table", torch.randn(256, 256))  # origin
        self.strategy = self.first_row  # kept

    def first_row(self):
        return self.table[0].sum().item()


def setup():
    gc.disable()

    def step():
        Lookup().strategy()

    return step


def release():
    gc.collect()
    gc.enable()
