"""A signal's handler saves a file and exits with a status of its own, in the middle of a batch."""

import os
import signal
import sys
from pathlib import Path

import torch
from _parts import batch, mlp


def on_signal(number, frame):
    Path("resume_at.txt").write_text(str(step))
    sys.exit(85)


signal.signal(signal.SIGUSR1, on_signal)
model = mlp()
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for step in range(5):
    loss = model(batch()).mean()
    if step == 1:
        os.kill(os.getpid(), signal.SIGUSR1)
    loss.backward()
    optimizer.step()
