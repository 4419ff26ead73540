"""A graph net on one whole graph, with cuSPARSE's product."""

import parts
import torch
import torch.nn.functional as F
from torch import nn

nodes = parts.batch_size(400) * 1000
edges = (
    torch.sparse_coo_tensor(torch.randint(0, nodes, (2, 20 * nodes)), torch.full((20 * nodes,), 0.05), (nodes, nodes))
    .cuda()
    .coalesce()
)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(128, 256), nn.Linear(256, 256), nn.Linear(256, 40)])

    def forward(self, x):
        for layer in self.layers:
            x = torch.sparse.mm(edges, layer(x.relu()))
        return x


model, features, labels = Net().cuda(), torch.randn(nodes, 128).cuda(), torch.randint(0, 40, (nodes,)).cuda()
parts.train(model, range(parts.STEPS), lambda _: F.cross_entropy(model(features), labels))
