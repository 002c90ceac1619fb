"""A throwaway leaf gets backward(create_graph=True), so leaf, .grad and graph form a C++ cycle that no Python variable reaches."""
import warnings
import weakref

import torch

EXPECT = {
    "verdict": "leak",
    "holder": ["grad"],
    "kind": "cycle",
    "bytes_per_step": 262148,
}

leaf_refs = []  # holds nothing strongly; only lets release() find the objects


def setup():
    warnings.filterwarnings("ignore", message=".*create_graph=True.*")

    def step():
        point = torch.randn(128, 256, requires_grad=True)  # origin
        energy = point.sin().sum()
        energy.backward(create_graph=True)  # kept, origin
        leaf_refs.append(weakref.ref(point))

    return step


def release():
    for ref in leaf_refs:
        leaf = ref()
        if leaf is not None:
            leaf.grad = None
