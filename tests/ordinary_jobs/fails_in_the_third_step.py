"""An error of the script's ends the process in a traced batch."""

import atexit

import torch
from _parts import batch, mlp

atexit.register(print, "cleaned up")
model = mlp()
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for step in range(5):
    model(batch()).mean().backward()
    if step == 2:
        raise ValueError("diverged")
    optimizer.step()
