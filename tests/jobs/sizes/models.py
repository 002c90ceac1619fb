"""Small models of many kinds, each with one size that is n: python models.py NAME N [STEPS]"""

import sys
import time

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
torch.backends.cudnn.enabled = False  # the test double has none


def tokens(*shape):
    return torch.zeros(shape, dtype=torch.long, device=DEVICE)


class Block(nn.Module):
    fused = False

    def __init__(self, width, heads=4):
        super().__init__()
        self.heads, self.norm1, self.norm2 = heads, nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    def attend(self, x):
        q, k, v = (each.unflatten(-1, (self.heads, -1)).transpose(1, 2) for each in self.qkv(x).chunk(3, -1))
        if self.fused:
            y = F.scaled_dot_product_attention(q, k, v)
        else:
            y = (q @ k.transpose(-1, -2) / q.size(-1) ** 0.5).softmax(-1) @ v
        return self.out(y.transpose(1, 2).flatten(2))

    def forward(self, x):
        x = x + self.attend(self.norm1(x))
        return x + self.mlp(self.norm2(x))


class GPT(nn.Module):
    chunked = False

    def __init__(self, width, words, layers=4):
        super().__init__()
        self.embed, self.head = nn.Embedding(words, width), nn.Linear(width, words)
        self.blocks = nn.ModuleList(Block(width) for _ in range(layers))

    def forward(self, ids):
        x = self.embed(ids)
        for block in self.blocks:
            x = block(x)
        if not self.chunked:
            return F.cross_entropy(self.head(x).flatten(0, 1), ids.flatten())
        part = lambda h, t: F.cross_entropy(self.head(h), t, reduction="sum")
        chunks = zip(x.flatten(0, -2).chunk(8), ids.flatten().chunk(8))
        return sum(checkpoint(part, h, t, use_reentrant=False) for h, t in chunks) / ids.numel()


def gpt():
    model = GPT(128, 4000)
    return model, lambda n: model(tokens(n, 128))


def gpt_by_length():
    model = GPT(128, 500)
    return model, lambda n: model(tokens(4, n))


def _llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        vocab_size=2000, hidden_size=256, intermediate_size=688, num_hidden_layers=4, num_attention_heads=4, use_cache=False
    )
    return LlamaForCausalLM(config)


def llama():
    model = _llama()
    return model, lambda n: model(ids := tokens(n, 96), labels=ids).loss


def llama_lora():
    from peft import LoraConfig, get_peft_model

    model = get_peft_model(_llama(), LoraConfig(r=8, target_modules=["q_proj", "v_proj"]))
    return model, lambda n: model(ids := tokens(n, 96), labels=ids).loss


def _encoder():
    layer = nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True)
    return nn.TransformerEncoder(layer, 4, enable_nested_tensor=False)


def encoder():
    model = _encoder()
    return model, lambda n: model(torch.ones(n, 64, 256, device=DEVICE)).mean()


def resnet():
    from torchvision.models import resnet18

    model = resnet18(num_classes=10)
    return model, lambda n: F.cross_entropy(model(torch.ones(n, 3, 96, 96, device=DEVICE)), tokens(n))


def convnet():
    layers = [m for a in (3, *[32] * 7) for m in (nn.Conv2d(a, 32, 3, padding=1), nn.GroupNorm(4, 32), nn.SiLU())]
    model = nn.Sequential(*layers)
    return model, lambda n: model(torch.ones(n, 3, 64, 64, device=DEVICE)).mean()


def mlp():
    model = nn.Sequential(*(m for _ in range(9) for m in (nn.Linear(1024, 1024), nn.GELU())))
    return model, lambda n: model(torch.ones(n, 1024, device=DEVICE)).square().mean()


def lstm():
    model = nn.LSTM(128, 512, 2, batch_first=True)
    return model, lambda n: model(torch.ones(n, 24, 128, device=DEVICE))[0].mean()


def unrolled_gru():
    model = nn.GRUCell(512, 512)

    def loss(n):
        state, total = torch.zeros(384, 512, device=DEVICE), 0
        for _ in range(n):
            state = model(torch.ones(384, 512, device=DEVICE), state)
            total = total + state.square().mean()
        return total

    return model, loss


def inference():
    model = GPT(256, 8000).eval().requires_grad_(False)
    return model, lambda n: model(tokens(n, 128))


MODELS = [gpt, gpt_by_length, llama, llama_lora, encoder, resnet, convnet, mlp, lstm, unrolled_gru, inference]


def build(name, make_optimizer=torch.optim.AdamW, context=torch.enable_grad):
    """The model, its optimizer if it trains, and a function of n that takes one step."""
    model, loss = next(each for each in MODELS if each.__name__ == name)()
    trained = [each for each in model.to(DEVICE).parameters() if each.requires_grad]
    optimizer = make_optimizer(trained) if trained else None

    def step(n):
        with context():
            value = loss(n)
        if optimizer:
            value.backward()
            optimizer.step()
            optimizer.zero_grad()

    return model, optimizer, step


if __name__ == "__main__":
    step = build(sys.argv[1])[-1]
    for _ in range(int(sys.argv[3]) if sys.argv[3:] else 8):
        step(int(sys.argv[2]))
    time.sleep(0.05)
