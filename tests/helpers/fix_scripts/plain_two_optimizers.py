import torch
from common import DEVICE, Net, keep, pairs
from torch import nn

maker, critic = Net(1024, 8).to(DEVICE), Net(1024, 8).to(DEVICE)
for_maker = torch.optim.Adam(maker.parameters(), lr=1e-4, betas=(0.5, 0.9), eps=1e-4)
for_critic = torch.optim.Adam(critic.parameters(), lr=1e-4, betas=(0.5, 0.9), eps=1e-4)
keep(nn.ModuleList([maker, critic]), "first")
for noise, real in pairs(4, 8):
    made = maker(noise.to(DEVICE))
    for_critic.zero_grad()
    (critic(made.detach()).mean() - critic(real.to(DEVICE)).mean()).backward()
    for_critic.step()
    for_maker.zero_grad()
    (-critic(made).mean()).backward()
    for_maker.step()
keep(nn.ModuleList([maker, critic]), "last")
