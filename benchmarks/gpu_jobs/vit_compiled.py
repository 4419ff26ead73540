"""A compiled vision transformer."""

import parts
import timm
import torch
import torch.nn.functional as F

model = torch.compile(timm.create_model("vit_base_patch16_224", depth=4).cuda())
parts.train(
    model,
    parts.loader(parts.image(), parts.batch_size(128)),
    lambda b: F.cross_entropy(model(b[0]), b[1]),
    dtype=torch.bfloat16,
)
