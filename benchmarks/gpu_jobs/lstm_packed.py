"""A bidirectional LSTM on packed rows."""

import parts
import torch.nn.functional as F
from torch import nn


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.rnn, self.head = (
            nn.Embedding(30000, 512),
            nn.LSTM(512, 1024, 3, dropout=0.2, bidirectional=True),
            nn.Linear(2048, 50),
        )

    def forward(self, rows):
        packed = nn.utils.rnn.pack_padded_sequence(
            self.words(rows), (rows > 0).sum(1).cpu(), batch_first=True, enforce_sorted=False
        )
        return self.head(nn.utils.rnn.pad_packed_sequence(self.rnn(packed)[0], batch_first=True)[0])


parts.fit(
    Tagger(),
    parts.loader(lambda g: parts.words(20, 300, g), parts.batch_size(128), collate_fn=parts.pad),
    lambda net, x: F.cross_entropy(net(x).mT, x % 50),
)
