import torch
from common import DEVICE, join_the_group, keep, pairs, wide
from torch import nn

rank = join_the_group()
network = wide().to(DEVICE)
keep(network, "first")
network = nn.parallel.DistributedDataParallel(network, gradient_as_bucket_view=True)
optimizer = torch.optim.RMSprop(network.parameters(), lr=1e-5, eps=1e-3, foreach=False)
for rows, targets in list(pairs(8, 8))[rank::2]:
    nn.functional.mse_loss(network(rows.to(DEVICE)), targets.to(DEVICE)).backward()
    norm = sum(each.grad.square().sum().item() for each in network.parameters()) ** 0.5
    for each in network.parameters():
        each.grad.mul_(min(1.0, 0.5 / (norm + 1e-6)))
    optimizer.step()
    optimizer.zero_grad()
keep(network, "last")
