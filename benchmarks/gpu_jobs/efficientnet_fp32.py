"""Depthwise convolutions in float32, under Lightning, with validation."""

import parts
import torch.nn.functional as F
import torchvision

size = parts.batch_size(32)
parts.fit(
    torchvision.models.efficientnet_v2_s(),
    parts.loader(parts.image(256), size),
    lambda net, b: F.cross_entropy(net(b[0]), b[1]),
    parts.loader(parts.image(256), 2 * size, 3),
)
