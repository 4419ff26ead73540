"""A custom function keeps a tensor on its context, and hooks collect and drop the layers' outputs."""

import torch
from _parts import batch, mlp


class Round(torch.autograd.Function):
    @staticmethod
    def forward(ctx, inputs):
        ctx.mask = inputs.abs() < 1
        return inputs.round()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.mask


model, outputs = mlp(64, 2048, 2048), []
model[0].register_forward_hook(lambda module, inputs, output: outputs.append(output))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for _ in range(4):
    (Round.apply(model(batch())).mean() + outputs.pop().mean()).backward()
    optimizer.step()
