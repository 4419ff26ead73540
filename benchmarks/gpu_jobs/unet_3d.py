"""A 3D U-Net with instance norm, in fp16."""

import itertools

import parts
import torch
import torch.nn.functional as F
from torch import nn


def double(a, b, stride=1):
    return nn.Sequential(
        nn.Conv3d(a, b, 3, stride, 1),
        nn.InstanceNorm3d(b, affine=True),
        nn.LeakyReLU(inplace=True),
        nn.Conv3d(b, b, 3, 1, 1),
        nn.InstanceNorm3d(b, affine=True),
        nn.LeakyReLU(inplace=True),
    )


class UNet(nn.Module):
    def __init__(self, widths=(32, 64, 128, 256)):
        super().__init__()
        pairs = list(itertools.pairwise(widths))
        self.down = nn.ModuleList([double(1, 32), *[double(a, b, 2) for a, b in pairs]])
        self.up = nn.ModuleList(nn.ConvTranspose3d(b, a, 2, 2) for a, b in pairs[::-1])
        self.mix = nn.ModuleList(double(b, a) for a, b in pairs[::-1])
        self.head = nn.Conv3d(32, 4, 1)

    def forward(self, x):
        skips = [x := block(x) for block in self.down][:-1]
        for up, mix in zip(self.up, self.mix, strict=False):
            x = mix(torch.cat([up(x), skips.pop()], 1))
        return self.head(x)


data = parts.loader(
    lambda g: (torch.rand(1, 128, 128, 128, generator=g), torch.randint(0, 4, (128, 128, 128), generator=g)),
    parts.batch_size(2),
)
parts.fit(UNet(), data, lambda net, b: F.cross_entropy(net(b[0]), b[1]), precision="16-mixed")
