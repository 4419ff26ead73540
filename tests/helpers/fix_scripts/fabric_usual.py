import torch
from common import keep, pairs, wide
from lightning.fabric import Fabric
from torch.utils.data import DataLoader

fabric = Fabric(devices=2)
fabric.launch()
model = wide()
keep(model, "first")
model = fabric.setup_module(model)
optimizer = fabric.setup_optimizers(torch.optim.SGD(model.parameters(), lr=0.001, momentum=0.9))
for rows, targets in fabric.setup_dataloaders(DataLoader(pairs(8, 8))):
    fabric.backward(torch.nn.functional.mse_loss(model(rows), targets))
    optimizer.step()
    optimizer.zero_grad()
keep(model, "last")
