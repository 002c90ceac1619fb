"""Only the first token of each sequence is collected, but the slice is a view of the whole hidden-state storage."""
import torch
from torch import nn

EXPECT = {
    "verdict": "leak",
    "holder": ["sentence_vectors"],
    "kind": "view",
    "bytes_per_step": 524288,
}

sentence_vectors = []


def setup():
    encoder = nn.Linear(16, 128)

    def step():
        with torch.no_grad():
            states = encoder(torch.randn(4, 256, 16))  # origin
        sentence_vectors.append(states[:, 0].detach().cpu())  # kept

    return step


def release():
    sentence_vectors[:] = [v.clone() for v in sentence_vectors]
