"""Both kinds of activation checkpointing, with autocast, dropout and accumulation."""

import torch
from _parts import batch, device, mlp
from torch.utils.checkpoint import checkpoint

model = torch.nn.ModuleList([mlp(64, 512, 64).append(torch.nn.Dropout()), mlp()])
optimizer = torch.optim.AdamW(model.parameters())
for index in range(8):
    with torch.autocast(device, torch.bfloat16):
        hidden = checkpoint(model[0], batch(), use_reentrant=False)
        loss = checkpoint(model[1], hidden, use_reentrant=True).mean()
    loss.backward()
    if index % 2:
        optimizer.step()
        optimizer.zero_grad()
