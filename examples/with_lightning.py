"""Watches a Lightning job that leaks, and sends the watcher's figures to its logger."""

from typing import Any

import lightning
import torch
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import graphtrace


class Autoencoder(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.encoder, self.decoder = nn.Linear(64, 512), nn.Linear(512, 64)
        self.codes: list[torch.Tensor] = []

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        code = self.encoder(batch[0]).relu()
        self.codes.append(code)  # the leak
        return nn.functional.mse_loss(self.decoder(code), batch[0])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters())


class LogMemory(lightning.Callback):
    def __init__(self, watcher: graphtrace.Watcher) -> None:
        self.watcher = watcher

    def on_train_batch_end(self, trainer: Any, pl_module: Any, *_: Any, **__: Any) -> None:
        pl_module.log_dict(self.watcher.metrics())


if __name__ == "__main__":
    model, data = Autoencoder(), TensorDataset(torch.randn(3200, 64))
    with graphtrace.watch("graphtrace-out") as watcher:
        trainer = lightning.Trainer(
            max_steps=100,
            accumulate_grad_batches=2,
            callbacks=[LogMemory(watcher)],
            logger=CSVLogger("logs"),
            enable_checkpointing=False,
        )
        trainer.fit(model, DataLoader(data, batch_size=32))
