"""An lru_cache on a method uses self as part of its key, so the class keeps every discarded model."""
import functools

from torch import nn

EXPECT = {
    "verdict": "leak",
    "holder": ["grid_size", "projection"],
    "kind": "tensor",
    "bytes_per_step": 263168,
}


class Detector(nn.Module):
    def __init__(self):
        super().__init__()
        self.projection = nn.Linear(256, 256)  # origin

    @functools.cache
    def grid_size(self, stride):
        return 256 // stride


def setup():
    def step():
        Detector().grid_size(8)  # kept

    return step


def release():
    Detector.grid_size.cache_clear()
