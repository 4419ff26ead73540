"""torch_geometric's GAT on batches of graphs of many sizes."""

import parts
import torch
import torch.nn.functional as F
from torch_geometric.data import Data
from torch_geometric.loader import DataLoader
from torch_geometric.nn import GAT, global_mean_pool


def graph(g):
    nodes = parts.between(100, 1500, g)
    return Data(
        torch.randn(nodes, 64, generator=g),
        torch.randint(0, nodes, (2, 12 * nodes), generator=g),
        y=torch.randn(1, 1, generator=g),
    )


size = parts.batch_size(32)
parts.fit(
    GAT(64, 256, 4, 1, heads=8),
    DataLoader(parts.Made(graph, 20 * size), size),
    lambda net, b: F.mse_loss(global_mean_pool(net(b.x, b.edge_index), b.batch), b.y),
)
