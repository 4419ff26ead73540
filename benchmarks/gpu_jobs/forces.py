"""A potential over neighbours within a cut-off, trained on forces by a second backward."""

import parts
import torch
from torch import nn


class Potential(nn.Module):
    def __init__(self):
        super().__init__()
        self.pair = nn.Sequential(nn.Linear(32, 256), nn.SiLU(), nn.Linear(256, 256), nn.SiLU())
        self.atom = nn.Sequential(nn.Linear(256, 256), nn.SiLU(), nn.Linear(256, 1))

    def forward(self, positions):
        frame, i, j = (torch.cdist(positions, positions) < 5).nonzero(as_tuple=True)
        distance = (positions[frame, i] - positions[frame, j]).square().sum(-1, keepdim=True).add(1e-6).sqrt()
        messages = self.pair(torch.sin(distance * torch.arange(32, device="cuda")))
        return self.atom(
            messages.new_zeros(positions.shape[:2].numel(), 256).index_add(0, frame * positions.shape[1] + i, messages)
        ).sum()


model = Potential().cuda()


def loss(positions):
    return torch.autograd.grad(model(positions.requires_grad_()), positions, create_graph=True)[0].square().mean()


parts.train(model, parts.loader(lambda g: torch.rand(500, 3, generator=g) * 22, parts.batch_size(16)), loss)
