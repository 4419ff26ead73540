import argparse

import torch
from common import DEVICE, deep, keep, pairs
from torch.utils.data import DataLoader

parser = argparse.ArgumentParser()
parser.add_argument("--batch-size", type=int, default=8)
parser.add_argument("--grad-accum", type=int, default=1)
options = parser.parse_args()
model = deep()
for block in model.blocks:
    torch.nn.utils.spectral_norm(block.linear)  # each forward moves its buffers on, under no_grad
model.to(DEVICE)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
keep(model, "first")
for at, (rows, targets) in enumerate(DataLoader(pairs(32, 2048), options.batch_size), 1):
    loss = torch.nn.functional.mse_loss(model(rows.to(DEVICE)), targets.to(DEVICE))
    (loss / options.grad_accum).backward()
    if at % options.grad_accum == 0:
        optimizer.step()
        optimizer.zero_grad()
keep(model, "last")
