"""A custom Function puts its own output on ctx instead of using save_for_backward, so the output and its node own each other until the (disabled) collector runs."""
import gc
import weakref

import torch
from torch import nn

EXPECT = {
    "verdict": "leak",
    "holder": ["kept_output"],
    "kind": "cycle",
    "bytes_per_step": 262144,
}

ctx_refs = []  # holds nothing strongly; only lets release() find the objects


class Exp(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.kept_output = x.exp()  # kept, origin
        ctx_refs.append(weakref.ref(ctx))
        return ctx.kept_output

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.kept_output


def setup():
    gc.disable()
    net = nn.Linear(16, 512)

    def step():
        net.zero_grad()
        Exp.apply(net(torch.randn(128, 16))).mean().backward()

    return step


def release():
    for ref in ctx_refs:
        ctx = ref()
        if ctx is not None:
            del ctx.kept_output
    gc.enable()
