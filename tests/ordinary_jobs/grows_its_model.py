"""Layers are replaced by wider ones and unfrozen as training goes on."""

import torch
from _parts import device, mlp, train

model = mlp()
model[0].requires_grad_(False)
for width in (1024, 2048, 4096):
    train(model, 1)
    model[0], model[2] = torch.nn.Linear(64, width, device=device), torch.nn.Linear(width, 8, device=device)
train(model, 2)
