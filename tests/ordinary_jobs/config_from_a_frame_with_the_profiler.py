"""A helper reads its caller's arguments from the frame, and the loop has a MemoryProfiler."""

import inspect

import torch
from _parts import batch, mlp, profiled


def callers_arguments():
    return inspect.currentframe().f_back.f_locals


def main(lr=0.1, steps=4):
    config = callers_arguments()
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), lr)
    with profiled(model, optimizer) as step:
        for _ in range(steps):
            model(batch()).mean().backward()
            optimizer.step()
            step()
    print(config["lr"], config["steps"])


main()
