"""Random knots of tensors, views, hooks, Functions and containers."""

import contextlib
import random
import warnings

import numpy as np
import torch
from torch.utils.checkpoint import checkpoint


class Remembers(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, extra, mode):
        out = x * 2
        ctx.save_for_backward(x, out) if mode & 1 else ctx.save_for_backward(x)
        ctx.extra = extra[0] if mode & 2 else None
        ctx.out = out if mode & 4 else None
        return out

    @staticmethod
    def backward(ctx, grad):
        return grad * 2, None, None


class Box:
    def __init__(self, item):
        self.item = item


class Slotted:
    __slots__ = ("item",)


def ignoring(captured):
    def hook(*_):
        return None if captured is captured else 0

    return hook


def numpy_box(item):
    array = np.empty(1, dtype=object)
    array[0] = Box(item)
    return array


class Tangle:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.tensors, self.others = [], []

    def build(self, size):
        """Returns what to keep under names. All else is let go of."""
        moves = [getattr(self, name) for name in sorted(vars(Tangle)) if name.startswith("add_")]
        self.add_leaf()
        with warnings.catch_warnings(action="ignore"):
            for _ in range(size):
                with contextlib.suppress(RuntimeError):  # such as an in-place change of a leaf
                    self.random.choice(moves)()
        torch.ones((), requires_grad=True).backward()  # empties the queue after a failed pass
        return [each for each in self.tensors + self.others if self.random.random() < 0.4]

    def tensor(self):
        return self.random.choice(self.tensors)

    def anything(self):
        return self.random.choice(self.tensors + self.others)

    def node(self):
        return self.tensor().grad_fn or Box(None)

    def add_leaf(self):
        self.tensors.append(
            torch.randn(self.random.randint(2, 200), requires_grad=self.random.random() < 0.8)
        )

    def add_unary(self):
        self.tensors.append(
            self.random.choice([torch.sin, torch.exp, torch.neg, torch.relu])(self.tensor())
        )

    def add_binary(self):
        self.tensors.append(self.tensor() * self.tensor().sum())

    def add_concatenation(self):
        self.tensors.append(torch.cat([self.tensor(), self.tensor()[:3]]).tanh())

    def add_view(self):
        tensor = self.tensor()
        self.tensors += self.random.choice(
            [lambda: [tensor[:2]], lambda: [tensor.detach()], lambda: tensor.chunk(2)]
        )()

    def add_two_outputs(self):
        self.tensors += torch.var_mean(self.tensor(), 0, keepdim=True)

    def add_in_place(self):
        self.tensor().mul_(self.tensor().mean())

    def add_slice_assignment(self):
        self.tensor()[:1] = self.tensor()[:1].cos()

    def add_function(self):
        self.tensors.append(
            Remembers.apply(self.tensor(), [self.anything()], self.random.randrange(8))
        )

    def add_checkpoint(self):
        self.tensors.append(
            checkpoint(torch.sin, self.tensor(), use_reentrant=self.random.random() < 0.5)
        )

    def add_packed(self):
        with torch.autograd.graph.saved_tensors_hooks(Box, lambda box: box.item):
            self.tensors.append(self.random.choice([torch.sin, torch.exp])(self.tensor()))

    def add_tensor_hook(self):
        tensor = self.tensor()
        register = [tensor.register_hook, tensor.register_post_accumulate_grad_hook]
        self.random.choice(register)(ignoring(self.anything()))

    def add_node_hook(self):
        if node := self.tensor().grad_fn:
            self.random.choice([node.register_hook, node.register_prehook])(
                ignoring(self.anything())
            )

    def add_node_metadata(self):
        if node := self.tensor().grad_fn:
            node.metadata["note"] = self.anything()

    def add_node_reference(self):
        self.others.append(self.node())

    def add_attribute(self):
        self.tensor().note = self.anything()

    def add_retained_grad(self):
        self.tensor().retain_grad()

    def add_backward(self):
        mode = self.random.randrange(3)
        self.tensor().sum().backward(retain_graph=mode > 0, create_graph=mode > 1)

    def add_numpy_round_trip(self):
        self.tensors.append(torch.from_numpy(self.tensor().detach().numpy()[:2]))

    def add_storage(self):
        self.others.append(self.tensor().untyped_storage())

    def add_container(self):
        a, b = self.anything(), self.anything()
        slotted = Slotted()
        slotted.item = a
        made = [
            [a, b],
            (a, b),
            {"x": a, "y": b},
            Box(a),
            slotted,
            ignoring(a),
            numpy_box(a),
            (x for x in [a]),
        ]
        self.others.append(self.random.choice(made))

    def add_back_reference(self):
        if lists := [each for each in self.others if type(each) is list]:
            self.random.choice(lists).append(self.anything())
