"""LBFGS calls its closure several times in each step."""

import torch
from _parts import batch, mlp

model, inputs = mlp(), batch()
optimizer = torch.optim.LBFGS(model.parameters(), max_iter=3, history_size=2)


def closure():
    optimizer.zero_grad()
    loss = model(inputs).square().mean()
    loss.backward()
    return loss


for _ in range(4):
    optimizer.step(closure)
