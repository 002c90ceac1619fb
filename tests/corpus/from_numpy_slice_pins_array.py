"""A short slice of a long NumPy recording is wrapped with from_numpy, so a tensor whose storage reports 1 KiB pins the whole array."""
import numpy as np
import torch

EXPECT = {
    "verdict": "leak",
    "holder": ["clips"],
    "kind": "view",
    "bytes_per_step": 524288,
}

clips = []


def setup():
    rng = np.random.default_rng(0)

    def step():
        recording = rng.random(131072, dtype=np.float32)
        clips.append(torch.from_numpy(recording[:256]))  # kept

    return step


def release():
    clips[:] = [clip.clone() for clip in clips]
