import copy

import torch
from common import DEVICE, deep, keep, pairs
from torch import nn

model = deep().to(DEVICE)
average = copy.deepcopy(model).requires_grad_(False)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
rows, targets = (each.to(DEVICE) for each in pairs(8, 2048).tensors)
keep(nn.ModuleList([model, average]), "first")
for _ in range(4):
    with torch.no_grad():
        taught = average(rows)
    guess = model(rows)
    (nn.functional.mse_loss(guess, targets) + nn.functional.mse_loss(guess, taught)).backward()
    optimizer.step()
    optimizer.zero_grad()
    with torch.no_grad():
        for slow, fast in zip(average.parameters(), model.parameters(), strict=True):
            slow.lerp_(fast, 0.5)
keep(nn.ModuleList([model, average]), "last")
