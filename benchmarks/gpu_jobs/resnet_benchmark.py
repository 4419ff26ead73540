"""ResNet-50 as most people train it: fp16, channels-last and cudnn.benchmark."""

import parts
import timm
import torch
import torch.nn.functional as F

torch.backends.cudnn.benchmark = True
model = timm.create_model("resnet50").cuda().to(memory_format=torch.channels_last)
parts.train(
    model,
    parts.loader(parts.image(), parts.batch_size(128), pin_memory=True, num_workers=2),
    lambda b: F.cross_entropy(model(b[0].contiguous(memory_format=torch.channels_last)), b[1]),
    torch.optim.SGD(model.parameters(), 0.01, 0.9),
    torch.float16,
)
