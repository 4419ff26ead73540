import torch
from common import DEVICE, Block, deep, keep, pairs
from torch.utils.data import DataLoader


class Centered(Block):
    def __init__(self, width):
        super().__init__(width)
        self.register_buffer("center", torch.zeros(width))

    def forward(self, rows):
        self.center = 0.9 * self.center + 0.1 * rows.detach().mean((0, 1))
        return super().forward(rows - self.center)


model = deep()
model.blocks = torch.nn.ModuleList(Centered(64) for _ in model.blocks)
optimizer = torch.optim.SGD(model.to(DEVICE).parameters(), lr=0.1)
keep(model, "first")
for rows, targets in DataLoader(pairs(4, 16384), batch_size=1):
    torch.nn.functional.mse_loss(model(rows.to(DEVICE)), targets.to(DEVICE)).backward()
    optimizer.step()
    optimizer.zero_grad()
keep(model, "last")
