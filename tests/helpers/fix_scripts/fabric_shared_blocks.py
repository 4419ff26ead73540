import lightning as L
import torch
from common import Block, keep, pairs
from torch import nn


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.head = nn.Linear(4, 64), nn.Linear(64, 4)
        self.layers = nn.ModuleList(Block(64, dropout=0.1) for _ in range(8))

    def forward(self, rows):
        rows = self.stem(rows)
        for layer in self.layers:
            rows = layer(rows)
        return nn.functional.linear(rows, self.stem.weight.T) + self.head(rows)


fabric = L.Fabric(devices=1)
model = Recurrent()
keep(model, "first")
model, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), lr=0.01))
rows, targets = fabric.to_device(pairs(8, 2048).tensors)
for _ in range(4):
    fabric.backward(nn.functional.mse_loss(model(rows), targets))
    fabric.clip_gradients(model, optimizer, max_norm=1.0)
    optimizer.step()
    optimizer.zero_grad()
keep(model, "last")
