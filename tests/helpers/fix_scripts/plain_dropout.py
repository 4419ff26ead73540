import torch
from common import DEVICE, deep, keep, pairs

model = deep(dropout=0.1).to(DEVICE)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
rows, targets = (each.to(DEVICE) for each in pairs(8, 2048).tensors)
keep(model, "first")
for _ in range(4):
    torch.nn.functional.mse_loss(model(rows), targets).backward()
    optimizer.step()
    optimizer.zero_grad()
keep(model, "last")
