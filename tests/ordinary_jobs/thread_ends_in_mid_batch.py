"""A thread gives up between a forward and its update."""

import threading

import torch
from _parts import batch, mlp


def trial():
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step in range(5):
        loss = model(batch()).mean()
        if step == 1:
            return
        loss.backward()
        optimizer.step()


thread = threading.Thread(target=trial)
thread.start()
thread.join()
