"""Abandoned token generators are never closed, and each suspended frame keeps its prompt activations."""
import itertools

import torch
from torch import nn

EXPECT = {
    "verdict": "leak",
    "holder": ["open_streams", "prompt_states"],
    "kind": "tensor",
    "bytes_per_step": 262144,
}

open_streams = {}


def stream_tokens(net):
    with torch.no_grad():
        prompt_states = net(torch.randn(128, 16))  # origin
    for position in range(len(prompt_states)):
        yield int(prompt_states[position].argmax())


def setup():
    net = nn.Linear(16, 512)
    request_ids = itertools.count()

    def step():
        request = next(request_ids)
        open_streams[request] = stream_tokens(net)  # kept
        next(open_streams[request])

    return step


def release():
    for stream in open_streams.values():
        stream.close()
