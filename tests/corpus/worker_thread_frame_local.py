"""no_grad is entered on the main thread only, so a worker thread's recurrent state, a local of its running frame, accumulates a graph."""
import queue
import threading

import torch
from torch import nn

EXPECT = {
    "verdict": "leak",
    "holder": ["voice_state"],
    "kind": "graph",
    "bytes_per_step": 262144,
}

commands, replies = queue.Queue(), queue.Queue()


def worker(cell):
    voice_state = torch.zeros(512, 128)
    while True:
        if commands.get() == "advance":
            voice_state = torch.tanh(cell(voice_state))  # kept, origin
        else:
            voice_state = voice_state.detach()
        replies.put(None)


def setup():
    threading.Thread(target=worker, args=(nn.Linear(128, 128),), daemon=True).start()

    def step():
        with torch.no_grad():
            commands.put("advance")
            replies.get(timeout=30)

    return step


def release():
    commands.put("detach")
    replies.get(timeout=30)
