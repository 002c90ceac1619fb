"""A copy-mechanism decoder rebuilds the same large one-hot matrix at every output position, and autograd saves each copy until backward."""
import torch
from torch import nn

EXPECT = {
    "verdict": "held",
    "holder": ["pending_loss"],
    "kind": "graph",
    "bytes_per_step": 0,
}

pending_loss = None
SOURCE, VOCAB, WIDTH, LENGTH = 64, 1000, 32, 24


class CopyDecoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.GRUCell(WIDTH, WIDTH)
        self.point = nn.Linear(WIDTH, SOURCE)

    def forward(self, source_ids, state):
        state = self.cell(state, state)
        attention = self.point(state).softmax(-1)
        blank = torch.zeros(1, SOURCE, VOCAB + SOURCE)
        one_hot = blank.scatter(2, source_ids[..., None], 1.0)  # origin
        return torch.bmm(attention[:, None], one_hot[..., :VOCAB])[:, 0], state


def setup():
    decoder = CopyDecoder()

    def step():
        global pending_loss
        source_ids = torch.randint(VOCAB, (1, SOURCE))
        state, loss = torch.zeros(1, WIDTH), 0.0
        for position in range(LENGTH):
            probs, state = decoder(source_ids, state)
            loss = loss - probs[0, int(source_ids[0, position])].log()
        pending_loss = loss  # kept

    return step


def release():
    global pending_loss
    pending_loss = None
