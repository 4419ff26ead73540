import random

import torch
from common import DEVICE, Block, keep, pairs
from torch import nn


class Jittered(Block):
    def forward(self, rows):
        return super().forward(rows * random.uniform(0.5, 1.5))


random.seed(0)
model = nn.Sequential(nn.Linear(4, 64), *(Jittered(64) for _ in range(8)), nn.Linear(64, 4)).to(DEVICE)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
rows, targets = (each.to(DEVICE) for each in pairs(8, 2048).tensors)
keep(model, "first")
for _ in range(4):
    nn.functional.mse_loss(model(rows), targets).backward()
    optimizer.step()
    optimizer.zero_grad()
keep(model, "last")
