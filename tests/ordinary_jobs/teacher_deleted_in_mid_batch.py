"""A new teacher is loaded for each step, and deleted between its forward and the student's."""

import torch
from _parts import batch, mlp

student = mlp()
optimizer = torch.optim.Adam(student.parameters())
for _ in range(5):
    teacher = mlp(64, 2048, 2048, 8).requires_grad_(False)
    target = teacher(batch(1))
    del teacher
    (student(batch(4096)) - target).square().mean().backward()
    optimizer.step()
