"""Non-leaf gates are differentiated with create_graph=True, so graphs pile up in the .grad of an anonymous leaf behind them that no optimizer ever zeroes."""
import warnings

import torch
from torch import nn

EXPECT = {
    "verdict": "leak",
    "holder": ["gates"],
    "kind": "graph",
    "bytes_per_step": 279560,
}

gates = None


def setup():
    global gates
    warnings.filterwarnings("ignore", message=".*create_graph=True.*")
    net = nn.Linear(2, 512, bias=False)
    opt = torch.optim.SGD(net.parameters(), lr=1e-3)
    gates = [torch.zeros(1, requires_grad=True).sigmoid()]

    def step():
        hidden = torch.tanh(net(torch.randn(128, 2)))  # origin
        (slope,) = torch.autograd.grad(hidden.sum(), net.weight, create_graph=True)
        spread = (slope * gates[0]).square().mean()
        meta = torch.autograd.grad(spread, gates, create_graph=True)
        torch.autograd.backward(gates, meta, create_graph=True)  # kept
        net.weight.grad = slope.detach()
        opt.step()
        opt.zero_grad()

    return step


def release():
    gates[0].grad_fn.next_functions[0][0].variable.grad = None
