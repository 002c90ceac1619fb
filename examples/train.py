"""A training loop with a leak. Find it with: graphtrace run examples/train.py"""

import torch
from torch import nn


class Trainer:
    def __init__(self) -> None:
        self.model = nn.Sequential(nn.Linear(256, 1024), nn.ReLU(), nn.Linear(1024, 10))
        self.optimizer = torch.optim.Adam(self.model.parameters())
        self.history: dict[str, list[torch.Tensor]] = {"train": [], "validation": []}

    def loss(self) -> torch.Tensor:
        inputs, labels = torch.randn(128, 256), torch.randint(10, (128,))
        return nn.functional.cross_entropy(self.model(inputs), labels)

    def step(self) -> None:
        self.optimizer.zero_grad()
        loss = self.loss()
        loss.backward()
        self.optimizer.step()
        self.history["train"].append(loss.detach())
        self.history["validation"].append(self.loss())


def main() -> None:
    trainer = Trainer()
    for _ in range(200):
        trainer.step()


if __name__ == "__main__":
    main()
