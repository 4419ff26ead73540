"""A function keeps its arguments with `locals()`, changes one of them, and saves them in the end."""

import json
from pathlib import Path

import torch
from _parts import batch, mlp


def main(lr=0.1, clip=0.01, steps=14):
    config = locals()
    config["note"] = "first try"
    lr /= 2
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), lr)
    for _ in range(steps):
        model(batch()).square().mean().backward()
        if config.get("clip"):
            torch.nn.utils.clip_grad_norm_(model.parameters(), config["clip"])
        optimizer.step()
    Path("config.json").write_text(json.dumps(config))


main()
