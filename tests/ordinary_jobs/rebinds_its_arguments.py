"""A forward drops its large input early, and a layer's caller has no other reference to it."""

import torch
from _parts import batch, device, train


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.head = torch.nn.Linear(64, 8)

    def features(self, wide):
        wide = wide.mean(0)
        return (wide + batch(16 * 256).view(16, 256, 64)).mean(0)

    def forward(self, inputs):
        return self.head(self.features(inputs.repeat(16, 1, 1)))


train(Model().to(device))
