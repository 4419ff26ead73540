"""It pickles the model and the optimizer in mid-batch, moves to another folder, and goes on with the copies."""

import os
import pickle
from pathlib import Path

import torch
from _parts import batch, mlp, train

model = mlp()
optimizer = torch.optim.Adam(model.parameters())
train(model, 1, optimizer)
model(batch()).mean().backward()
os.mkdir("run")
os.chdir("run")
saved = pickle.dumps((model, optimizer, torch.optim.Optimizer.__init__))
Path("names.txt").write_text(repr([sorted(vars(model)), sorted(vars(optimizer))]))
del model, optimizer
model, optimizer, _ = pickle.loads(saved)
train(model, 4, optimizer)
