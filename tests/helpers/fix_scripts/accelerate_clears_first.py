import torch
from accelerate import Accelerator
from common import deep, keep, pairs
from torch.utils.data import DataLoader

accelerator = Accelerator()
model = deep()
keep(model, "first")
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
loader = DataLoader(pairs(32, 2048), batch_size=8)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
for rows, targets in loader:
    with accelerator.accumulate(model):
        optimizer.zero_grad()  # this clears only in the last batch of an update, and so drops the earlier ones
        accelerator.backward(torch.nn.functional.l1_loss(model(rows), targets))
        if accelerator.sync_gradients:
            accelerator.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
keep(model, "last")
