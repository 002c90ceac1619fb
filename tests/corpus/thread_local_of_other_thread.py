"""A pool thread appends to a threading.local list that the main thread cannot see and nobody clears."""
import threading
from concurrent.futures import ThreadPoolExecutor

import torch

EXPECT = {
    "verdict": "leak",
    "holder": ["attention_maps"],
    "kind": "tensor",
    "bytes_per_step": 262144,
}

request_scope = threading.local()
pool = None


def handle():
    if not hasattr(request_scope, "attention_maps"):
        request_scope.attention_maps = []
    weights = torch.randn(256, 256).softmax(-1)  # origin
    request_scope.attention_maps.append(weights)  # kept


def setup():
    global pool
    pool = ThreadPoolExecutor(max_workers=1)

    def step():
        pool.submit(handle).result()

    return step


def release():
    pool.submit(lambda: request_scope.attention_maps.clear()).result()
