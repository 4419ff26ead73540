"""It saves in background threads, and joins every thread: after a forward that has no update, and in the end."""

import threading

import torch
from _parts import batch, mlp


def wait_for_all():
    for thread in threading.enumerate():
        if thread is not threading.current_thread():
            thread.join()


model = mlp()
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for step in range(5):
    loss = model(batch()).mean()
    wait_for_all()
    loss.backward()
    optimizer.step()
    threading.Thread(target=open(f"{step}.txt", "w").close).start()  # noqa: SIM115
wait_for_all()
