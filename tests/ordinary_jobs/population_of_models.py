"""Many small models are trained in turn and kept, and a frozen network is sliced in each step."""

import torch
from _parts import batch, mlp

frozen, population = mlp(*[64] * 20).requires_grad_(False), []
for _ in range(20):
    model = mlp(64, 16, 8)
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(2):
        model(frozen[:5](batch())).mean().backward()
        optimizer.step()
    population.append(model)
