"""A streaming LSTM keeps its state tuple on the module between calls without detaching it."""
import torch
from torch import nn

EXPECT = {
    "verdict": "leak",
    "holder": ["streamer", "carry"],
    "kind": "graph",
    "bytes_per_step": 231424,
}

streamer = None


class Streamer(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.LSTMCell(8, 128)
        self.carry = None

    def forward(self, x):
        self.carry = self.cell(x, self.carry)  # kept, origin
        return self.carry[0]


def setup():
    global streamer
    streamer = Streamer()

    def step():
        streamer(torch.randn(64, 8)).argmax(1).tolist()

    return step


def release():
    streamer.carry = tuple(t.detach() for t in streamer.carry)
