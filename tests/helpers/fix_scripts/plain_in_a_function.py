from functools import partial

import torch
from common import DEVICE, deep, keep, pairs


def checkpoint(model):
    keep(model, "last")


def main():
    make_optimizer = partial(torch.optim.SGD, lr=0.1)
    model = deep().to(DEVICE)
    optimizer = make_optimizer(model.parameters())
    keep(model, "first")
    for rows, targets in torch.utils.data.DataLoader(pairs(4, 16384)):
        torch.nn.functional.mse_loss(model(rows.to(DEVICE)), targets.to(DEVICE)).backward()
        optimizer.step()
        optimizer.zero_grad()
    checkpoint(model)


main()
