"""gc.freeze() is called while a self-referencing session is alive, so after it is dropped neither gc.collect() nor gc.get_objects() sees it."""
import gc

import torch

EXPECT = {
    "verdict": "leak",
    "holder": ["kv_pages"],
    "kind": "cycle",
    "bytes_per_step": 262144,
}


class Session:
    def __init__(self):
        self.kv_pages = torch.zeros(256, 256)  # origin
        self.owner = self  # kept


def setup():
    def step():
        session = Session()
        gc.freeze()
        session.kv_pages.sum().item()

    return step


def release():
    gc.unfreeze()
    gc.collect()
