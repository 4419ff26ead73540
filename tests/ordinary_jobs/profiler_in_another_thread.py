"""A second thread profiles its own work while the first is between a forward and its update."""

import threading

import torch
from _parts import batch, mlp


def look():
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        torch.ones(4).add_(1)
    print(sorted({event.name for event in profile.events() if event.name.startswith("aten::")}))


model = mlp()
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for step in range(4):
    loss = model(batch()).mean()
    if step == 1:
        thread = threading.Thread(target=look)
        thread.start()
        thread.join()
    loss.backward()
    optimizer.step()
