"""The loop is a generator, which an asyncio task drives."""

import asyncio

import torch
from _parts import batch, mlp


def steps(model):
    optimizer = torch.optim.Adam(model.parameters())
    for step in range(14):
        output = model(batch())
        output.mean().backward()
        del output
        optimizer.step()
        yield step


async def main():
    for step in steps(mlp(64, 64, 4096)):
        await asyncio.sleep(0)
        print(step)


asyncio.run(main())
