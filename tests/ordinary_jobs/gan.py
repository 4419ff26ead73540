"""Two optimizers, of which one steps every other time."""

import torch
from _parts import batch, mlp

generator, critic = mlp(64, 512, 64), mlp(64, 512, 1)
of_generator, of_critic = torch.optim.Adam(generator.parameters()), torch.optim.RMSprop(critic.parameters())
for step in range(8):
    fake = generator(batch())
    (critic(fake.detach()).mean() - critic(batch()).mean()).backward()
    of_critic.step()
    of_critic.zero_grad()
    if step % 2:
        (-critic(fake)).mean().backward()
        of_generator.step()
        of_generator.zero_grad()
