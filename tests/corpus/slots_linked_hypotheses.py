"""Each search hypothesis is a __slots__ object that points to its parent and keeps its own decoder state, so the path to old states grows with every step."""
import torch

EXPECT = {
    "verdict": "leak",
    "holder": ["best", "decoder_state"],
    "kind": "tensor",
    "bytes_per_step": 131072,
}

best = None


class Hypothesis:
    __slots__ = ("parent", "token", "decoder_state")

    def __init__(self, parent, token, decoder_state):
        self.parent, self.token, self.decoder_state = parent, token, decoder_state


def setup():
    global best
    best = Hypothesis(None, 0, torch.randn(128, 256))

    def step():
        global best
        state = torch.tanh(best.decoder_state + 0.1)  # origin
        best = Hypothesis(best, int(state[0].argmax()), state)  # kept

    return step


def release():
    node = best.parent
    while node is not None:
        node.decoder_state, node = None, node.parent
