import sys

import torch
from common import DEVICE, deep, keep, pairs
from torch.nn import functional
from torch.utils.data import DataLoader

settings = {name: int(value) for name, value in (word.split("=") for word in sys.argv[1:])}
model = deep().to(DEVICE)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
keep(model, "first")
for at, (first, second) in enumerate(DataLoader(pairs(32, 1024), settings["batch"]), 1):
    ours, theirs = (model(each.to(DEVICE))[:, 0] for each in (first, second))
    loss = functional.cross_entropy(ours @ theirs.T, torch.arange(len(ours), device=DEVICE))
    (loss / settings["accumulate"]).backward()
    if at % settings["accumulate"] == 0:
        optimizer.step()
        optimizer.zero_grad()
keep(model, "last")
