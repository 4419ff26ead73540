"""What the scripts beside this one share. Each of them is a case of `test_same_job.py`."""

import contextlib
import os

import torch
from torch import nn

device = "cuda" if torch.cuda.is_available() else "cpu"


def mlp(*widths):
    widths = widths or (64, 512, 8)
    layers = []
    for inputs, outputs in zip(widths, widths[1:], strict=False):  # noqa: RUF007
        layers += [nn.Linear(inputs, outputs), nn.ReLU()]
    return nn.Sequential(*layers[:-1]).to(device)


def batch(rows=256, width=64):
    return torch.randn(rows, width, device=device)


def train(model, steps=5, optimizer=None):
    optimizer = optimizer or torch.optim.Adam(model.parameters())
    for _ in range(steps):
        model(batch()).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


@contextlib.contextmanager
def profiled(model, optimizer):
    """Gives the `step` of a MemoryProfiler in the run that is measured, and an empty function in the other."""
    if "MEASURED_INTO" not in os.environ:
        yield lambda: None
        return
    from lightning_memviz import MemoryProfiler

    with MemoryProfiler(model, optimizer, os.environ["MEASURED_INTO"]) as profiler:
        yield profiler.step


def fit(module, batches=6, **options):
    from lightning import Trainer

    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    loader = torch.utils.data.DataLoader(torch.randn(batches * 64, 64), 64)
    Trainer(devices=1, max_epochs=2, **quiet, **options).fit(module, loader)
