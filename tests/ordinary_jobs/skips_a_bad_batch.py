"""A batch of the wrong width raises inside the model. The loop catches that and goes on."""

import torch
from _parts import batch, mlp

model = mlp()
optimizer = torch.optim.Adam(model.parameters())
for width in (64, 4096, 64, 64, 4096, 64):
    try:
        model(batch(256, width)).mean().backward()
    except RuntimeError:
        print("skipped", width)
        continue
    optimizer.step()
    optimizer.zero_grad()
