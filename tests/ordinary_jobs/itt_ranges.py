"""Each backward is marked for VTune."""

import torch
from _parts import batch, mlp

model = mlp()
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for _ in range(4):
    loss = model(batch()).mean()
    with torch.autograd.profiler.emit_itt():
        loss.backward()
    optimizer.step()
