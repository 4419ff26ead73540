"""Each weight has an optimizer of its own, which steps as soon as its gradient is there."""

import torch
from _parts import batch, mlp

model = mlp(64, 1024, 1024, 8)
optimizers = {each: torch.optim.Adam([each]) for each in model.parameters()}


def update(weight):
    optimizers[weight].step()
    optimizers[weight].zero_grad()


for weight in optimizers:
    weight.register_post_accumulate_grad_hook(update)
for _ in range(4):
    model(batch()).mean().backward()
