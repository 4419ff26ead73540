import torch
from accelerate import Accelerator
from common import DEVICE, keep, pairs, wide
from torch.utils.data import DataLoader

accelerator = Accelerator(cpu=DEVICE == "cpu")
model = wide()
keep(model, "first")
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, eps=1e-4)
model, optimizer, loader = accelerator.prepare(model, optimizer, DataLoader(pairs(8, 8)))
for rows, targets in loader:
    accelerator.backward(torch.nn.functional.mse_loss(model(rows), targets))
    optimizer.step()
    optimizer.zero_grad()
keep(model, "last")
