"""The collate function runs a trainable encoder outside the evaluation loop's no_grad block, so every batch the loop keeps drags the encoder's graph along."""
import itertools

import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

EXPECT = {
    "verdict": "leak",
    "holder": ["seen_batches", "node_vectors"],
    "kind": "graph",
    "bytes_per_step": 262496,
}

seen_batches = []


class Pairs(IterableDataset):
    def __iter__(self):
        return ((i % 128, (i * 7) % 128) for i in itertools.count())


class Collator:
    def __init__(self):
        self.features = torch.randn(128, 16)
        self.lift = nn.Linear(16, 512)
        self.squeeze = nn.Linear(512, 8)

    def __call__(self, pairs):
        hidden = torch.relu(self.lift(self.features))  # origin
        return {"node_vectors": self.squeeze(hidden)[torch.tensor(pairs)]}


def setup():
    batches = iter(DataLoader(Pairs(), batch_size=4, collate_fn=Collator()))
    classifier = nn.Linear(16, 2)

    def step():
        batch = next(batches)
        with torch.no_grad():
            batch["label"] = classifier(batch["node_vectors"].flatten(1)).argmax(1)
        seen_batches.append(batch)  # kept

    return step


def release():
    for batch in seen_batches:
        batch["node_vectors"] = batch["node_vectors"].detach()
