"""A loss on the gradient of the inputs, through a second backward."""

import torch
from _parts import batch, mlp

model = mlp()
optimizer = torch.optim.Adam(model.parameters())
for _ in range(4):
    inputs = batch().requires_grad_()
    (slope,) = torch.autograd.grad(model(inputs).tanh().sum(), inputs, create_graph=True)
    slope.square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
