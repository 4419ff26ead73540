"""An average of the weights is evaluated between the epochs, and its results are dropped at once."""

import torch
from _parts import batch, mlp, train

model = mlp(64, 64, 2048)
average, optimizer = torch.optim.swa_utils.AveragedModel(model), torch.optim.Adam(model.parameters())
for _ in range(3):
    train(model, 2, optimizer)
    average.update_parameters(model)
    with torch.no_grad():
        for _ in range(3):
            average(batch(2048)).sum()
