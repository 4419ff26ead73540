import torch
from common import DEVICE, keep, pairs, wide
from torch.utils.data import DataLoader


def main():
    net = wide().to(DEVICE)
    keep(net, "first")
    adam = torch.optim.AdamW(
        net.parameters(),
        lr=1e-4,
    )
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(adam, 4)
    for rows, targets in DataLoader(pairs(4, 8), 1):
        adam.zero_grad()
        (net(rows.to(DEVICE)) - targets.to(DEVICE)).square().mean().backward()
        torch.nn.utils.clip_grad_norm_(net.parameters(), 0.5)
        adam.step()
        schedule.step()
    keep(net, "last")


main()
