"""Watches a Transformers job that leaks, and sends the watcher's figures to its loggers."""

from typing import Any

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

import graphtrace


class WatchedTrainer(Trainer):
    watcher: graphtrace.Watcher

    def log(self, logs: dict[str, float], *arguments: Any, **options: Any) -> None:
        super().log(logs | self.watcher.metrics(), *arguments, **options)


if __name__ == "__main__":
    config: dict[str, Any] = {"n_layer": 2, "n_embd": 64, "n_head": 2, "vocab_size": 500}
    model = GPT2LMHeadModel(GPT2Config(**config))
    activations = []
    model.get_submodule("transformer.h.0.mlp").register_forward_hook(
        lambda module, inputs, output: activations.append(output)  # the leak
    )
    rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(500, (256, 16))]
    arguments = TrainingArguments(
        "logs", max_steps=100, gradient_accumulation_steps=2, logging_steps=50, save_strategy="no"
    )
    trainer = WatchedTrainer(model, arguments, train_dataset=rows)
    with graphtrace.watch("graphtrace-out") as trainer.watcher:
        trainer.train()
