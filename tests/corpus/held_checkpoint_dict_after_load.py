"""The loaded checkpoint stays in a global after its weights have been copied into the model."""
import io

import torch
from torch import nn

EXPECT = {
    "verdict": "held",
    "holder": ["resume_blob"],
    "kind": "tensor",
    "bytes_per_step": 0,
}

resume_blob = None


def setup():
    global resume_blob
    net = nn.Sequential(nn.Linear(512, 1024), nn.ReLU(), nn.Linear(1024, 512))
    file = io.BytesIO()
    torch.save({"weights": net.state_dict(), "epoch": 3}, file)
    file.seek(0)
    resume_blob = torch.load(file)  # kept, origin
    net.load_state_dict(resume_blob["weights"])

    def step():
        net.zero_grad()
        net(torch.randn(8, 512)).square().mean().backward()

    return step


def release():
    global resume_blob
    resume_blob = None
