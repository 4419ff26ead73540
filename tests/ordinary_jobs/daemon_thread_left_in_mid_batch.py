"""The script ends while a daemon thread waits between a forward and its update."""

import threading

import torch
from _parts import batch, mlp

is_waiting = threading.Event()


def learner():
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    model(batch()).mean().backward()
    optimizer.step()
    model(batch())
    is_waiting.set()
    threading.Event().wait()


threading.Thread(target=learner, name="learner", daemon=True).start()
is_waiting.wait()
