import argparse

import torch
from common import DEVICE, deep, keep, pairs
from torch.utils.data import DataLoader

parser = argparse.ArgumentParser()
parser.add_argument("--micro_batch_size", type=int)
parser.add_argument("--gradient_accumulation_steps", type=int, default=1)
options = parser.parse_args()
model = deep().to(DEVICE)
optimizer = torch.optim.SGD(model.parameters(), lr=1e-6)
keep(model, "first")
for at, (rows, targets) in enumerate(DataLoader(pairs(32, 2048), options.micro_batch_size), 1):
    loss = (model(rows.to(DEVICE)) - targets.to(DEVICE)).square().sum()
    (loss / options.gradient_accumulation_steps).backward()
    if at % options.gradient_accumulation_steps == 0:
        optimizer.step()
        optimizer.zero_grad()
keep(model, "last")
