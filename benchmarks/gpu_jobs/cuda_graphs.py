"""torch.compile with CUDA graphs."""

import parts
import torch
from torch import nn

layer = nn.TransformerEncoderLayer(512, 8, 2048, batch_first=True, norm_first=True)
model = torch.compile(nn.TransformerEncoder(layer, 3, enable_nested_tensor=False).cuda(), mode="reduce-overhead")
parts.train(
    model,
    parts.loader(lambda g: torch.rand(512, 512, generator=g), parts.batch_size(64)),
    lambda x: model(x).square().mean(),
    dtype=torch.bfloat16,
)
