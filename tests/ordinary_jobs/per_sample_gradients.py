"""torch.func takes the gradients, and no backward is called."""

import torch
from _parts import batch, mlp
from torch.func import functional_call, grad, vmap

model = mlp(64, 32, 8)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for _ in range(4):
    weights = {name: each.detach() for name, each in model.named_parameters()}
    of_one = grad(lambda weights, row: functional_call(model, weights, row).sum())
    gradients = vmap(of_one, (None, 0))(weights, batch(32))
    for name, each in model.named_parameters():
        each.grad = gradients[name].mean(0)
    optimizer.step()
