"""The same measurements in a loop of your own."""

import torch
from tiny_gpt import TinyGPT, text

from lightning_memviz import MemoryProfiler

model = TinyGPT()
optimizer = torch.optim.AdamW(model.parameters())

with MemoryProfiler(model, optimizer, "lightning_logs/plain_loop") as profiler:
    for batch in text(batches=4):
        loss = model.training_step(batch)
        profiler.point("after forward")
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        profiler.step()
