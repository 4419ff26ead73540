"""Each task adapts a deep copy of the model, which is dropped afterwards."""

import copy

import torch
from _parts import mlp, train

model = mlp(64, 2048, 8)


def adapt():
    learner = train(copy.deepcopy(model), steps=2)
    with torch.no_grad():
        for own, learned in zip(model.parameters(), learner.parameters(), strict=True):
            own.lerp_(learned, 0.1)


for _ in range(4):
    adapt()
