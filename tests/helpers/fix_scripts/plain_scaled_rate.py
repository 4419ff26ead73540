import argparse

import torch
from common import DEVICE, deep, keep, pairs
from torch.utils.data import DataLoader

parser = argparse.ArgumentParser()
parser.add_argument("--batch_size", type=int)
parser.add_argument("--accum_iter", type=int, default=1)
options = parser.parse_args()
model = deep().to(DEVICE)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01 * options.batch_size)
keep(model, "first")
for at, (rows, targets) in enumerate(DataLoader(pairs(32, 2048), options.batch_size), 1):
    loss = torch.nn.functional.mse_loss(model(rows.to(DEVICE)), targets.to(DEVICE))
    (loss / options.accum_iter).backward()
    if at % options.accum_iter == 0:
        optimizer.step()
        optimizer.zero_grad()
keep(model, "last")
