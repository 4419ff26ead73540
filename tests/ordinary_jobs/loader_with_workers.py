"""Forked workers start anew in each epoch, and draw random numbers."""

import threading

import torch
from _parts import device, mlp


class Noise(torch.utils.data.Dataset):
    def __len__(self):
        return 16

    def __getitem__(self, index):
        return torch.randn(64)


model = mlp()
optimizer = torch.optim.Adam(model.parameters())
for _ in range(2):
    for inputs in torch.utils.data.DataLoader(Noise(), 8, shuffle=True, num_workers=1):
        model(inputs.to(device)).mean().backward()
        optimizer.step()
for thread in threading.enumerate():
    if thread.name == "QueueFeederThread":  # it ends a moment after its loader
        thread.join()
