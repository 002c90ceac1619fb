"""Each workload builds its model on a device, and returns one step."""

import itertools
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import nn

Step = Callable[[], object]


def _training(
    model: nn.Module, loss: Callable[[], torch.Tensor], kind: Any = torch.optim.SGD
) -> Step:
    optimizer = kind(model.parameters(), lr=1e-4)

    def step() -> None:
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()

    return step


def _mlp(device: str) -> nn.Module:
    return nn.Sequential(*(part for _ in range(16) for part in (nn.Linear(32, 32), nn.ReLU()))).to(
        device
    )


def tiny_ops(device: str) -> Step:
    model, x = _mlp(device), torch.randn(8, 32, device=device)
    return _training(model, lambda: model(x).sum())


def lstm_decoder(device: str) -> Step:
    model = nn.ModuleList([nn.LSTMCell(64, 64), nn.Linear(64, 64)]).to(device)
    start = torch.randn(8, 64, device=device)

    def loss() -> torch.Tensor:
        x, state, outputs = start, None, []
        for _ in range(24):
            state = model[0](x, state)
            outputs.append(x := model[1](state[0]))
        return torch.stack(outputs).square().mean()

    return _training(model, loss)


def narrow_mlp(device: str) -> Step:
    layers = (part for _ in range(32) for part in (nn.Linear(8, 8), nn.Tanh()))
    model, x = nn.Sequential(*layers).to(device), torch.randn(4, 8, device=device)
    return _training(model, lambda: model(x).sum(), torch.optim.Adam)


def gru_with_norm(device: str) -> Step:
    model = nn.ModuleList([nn.GRUCell(16, 16), nn.LayerNorm(16)]).to(device)
    inputs = torch.randn(32, 4, 16, device=device)

    def loss() -> torch.Tensor:
        state = torch.zeros_like(inputs[0])
        for x in inputs:
            state = model[1](model[0](x, state))
        return state.square().mean()

    return _training(model, loss)


def transformer(device: str) -> Step:
    layer = nn.TransformerEncoderLayer(128, 4, 512, batch_first=True)
    model, x = nn.TransformerEncoder(layer, 4).to(device), torch.randn(4, 32, 128, device=device)
    return _training(model, lambda: model(x).square().mean(), torch.optim.AdamW)


def resnet18(device: str) -> Step:
    from transformers import ResNetConfig, ResNetModel

    config = ResNetConfig(layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512])
    model, x = ResNetModel(config).to(device), torch.randn(2, 3, 64, 64, device=device)
    return _training(model, lambda: model(x).pooler_output.square().mean())


def _distilgpt2(device: str) -> tuple[Any, torch.Tensor]:
    """The architecture, with random weights: they make no difference to the time."""
    from transformers import GPT2Config, GPT2LMHeadModel

    return GPT2LMHeadModel(GPT2Config(n_layer=6)).to(device), torch.randint(50_000, (1, 16)).to(
        device
    )


def distilgpt2_training(device: str) -> Step:
    model, ids = _distilgpt2(device)
    return _training(model, lambda: model(ids, labels=ids).loss)


def distilgpt2_generate(device: str) -> Step:
    model, ids = _distilgpt2(device)
    options = {
        "min_new_tokens": 4,
        "max_new_tokens": 4,
        "pad_token_id": 0,
        "attention_mask": torch.ones_like(ids),
    }
    model.eval()
    return lambda: model.generate(ids, **options)


def compiled(device: str) -> Step:
    model, x = _mlp(device), torch.randn(8, 32, device=device)
    fast = torch.compile(model)
    return _training(model, lambda: fast(x).sum())


def deep_stack(device: str) -> Step:
    step = tiny_ops(device)

    def down(frames: int) -> object:
        return down(frames - 1) if frames else step()

    return lambda: down(100)


def changing_shapes(device: str) -> Step:
    model, sizes = _mlp(device), itertools.cycle([3, 17, 8, 29, 1, 12, 23, 5])
    return _training(model, lambda: model(torch.randn(next(sizes), 32, device=device)).sum())


def four_threads(device: str) -> Step:
    steps, pool, together = (
        [tiny_ops(device) for _ in range(4)],
        ThreadPoolExecutor(4),
        threading.Barrier(4),
    )

    def run(step: Step) -> None:
        together.wait()
        step()

    return lambda: list(pool.map(run, steps))


WORKLOADS: dict[str, Callable[[str], Step]] = {
    "tiny ops": tiny_ops,
    "LSTM decoder": lstm_decoder,
    "narrow MLP": narrow_mlp,
    "GRU with LayerNorm": gru_with_norm,
    "transformer": transformer,
    "ResNet-18": resnet18,
    "distilgpt2 training": distilgpt2_training,
    "distilgpt2 generate": distilgpt2_generate,
    "torch.compile": compiled,
    "100 frames deep": deep_stack,
    "changing shapes": changing_shapes,
    "four threads": four_threads,
}
NEED_REAL_KERNELS = ("torch.compile", "distilgpt2 generate")  # the CUDA test double runs none
