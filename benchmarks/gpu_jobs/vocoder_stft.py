"""A vocoder with weight norm, and a loss on spectrograms of three resolutions."""

import parts
import torch
import torch.nn.functional as F
from torch import nn

norm = nn.utils.parametrizations.weight_norm
layers = [norm(nn.Conv1d(80, 512, 7, padding=3))]
for width, rate in ((512, 8), (256, 8), (128, 2), (64, 2)):
    layers += [nn.LeakyReLU(0.1), norm(nn.ConvTranspose1d(width, width // 2, 2 * rate, rate, rate // 2))]
    layers += [
        m
        for d in (1, 3, 5)
        for m in (nn.LeakyReLU(0.1), norm(nn.Conv1d(width // 2, width // 2, 7, dilation=d, padding=3 * d)))
    ]
model = nn.Sequential(*layers, nn.Conv1d(32, 1, 7, padding=3), nn.Flatten()).cuda()


def spectrum(wave, size):
    return (
        torch.stft(wave, size, size // 4, window=torch.hann_window(size, device="cuda"), return_complex=True)
        .abs()
        .add(1e-5)
        .log()
    )


def loss(batch):
    made = model(batch[0])
    return sum(F.l1_loss(spectrum(made, size), spectrum(batch[1], size)) for size in (512, 1024, 2048))


parts.train(
    model,
    parts.loader(lambda g: (torch.randn(80, 128, generator=g), torch.randn(32768, generator=g)), parts.batch_size(32)),
    loss,
)
