"""A Fourier neural operator on a grid whose side is no power of two."""

import parts
import torch
import torch.nn.functional as F
from torch import nn


class Spectral(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.skip = (
            nn.Parameter(torch.randn(64, 64, 16, 16, dtype=torch.cfloat) / 4096),
            nn.Conv2d(64, 64, 1),
        )

    def forward(self, x):
        spectrum = torch.fft.rfft2(x)
        kept = torch.zeros_like(spectrum)
        kept[..., :16, :16] = torch.einsum("bixy,ioxy->boxy", spectrum[..., :16, :16], self.weight)
        return F.gelu(torch.fft.irfft2(kept, x.shape[-2:]) + self.skip(x))


model = nn.Sequential(nn.Conv2d(3, 64, 1), *[Spectral() for _ in range(4)], nn.Conv2d(64, 1, 1)).cuda()
parts.train(model, parts.loader(parts.image(211), parts.batch_size(16)), lambda b: model(b[0]).square().mean())
