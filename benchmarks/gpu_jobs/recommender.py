"""Large embedding bags with sparse gradients."""

import parts
import torch
from torch import nn


class Ranker(nn.Module):
    def __init__(self):
        super().__init__()
        self.tables = nn.ModuleList(nn.EmbeddingBag(500_000, 128, sparse=True) for _ in range(6))
        self.top = nn.Sequential(nn.Linear(768, 1024), nn.ReLU(), nn.Linear(1024, 1))

    def forward(self, ids):
        return self.top(torch.cat([table(ids[:, i]) for i, table in enumerate(self.tables)], 1))


with torch.device("cuda"):
    model = Ranker()
data = [torch.randint(0, 500_000, (parts.batch_size(16384), 6, 20)) for _ in range(parts.STEPS)]
parts.train(model, data, lambda ids: model(ids).square().mean(), torch.optim.Adagrad(model.parameters()))
