"""The large output of each step is a local variable, which ends with the step."""

import torch
from _parts import batch, mlp

model = mlp(64, 64, 4096)
optimizer = torch.optim.SGD(model.parameters(), 1e-3)


def train_step(inputs):
    output = model(inputs)
    output.backward(torch.ones_like(output))
    optimizer.step()
    optimizer.zero_grad()


for _ in range(26):
    train_step(batch())
