"""RetinaNet: anchors are matched to boxes by value."""

import parts
import torch
import torchvision


def sample(g):
    count = parts.between(1, 20, g)
    corner = torch.rand(count, 2, generator=g) * 300
    boxes = torch.cat([corner, corner + 20 + torch.rand(count, 2, generator=g) * 150], 1)
    return torch.rand(3, 480, 640, generator=g), {"boxes": boxes, "labels": torch.randint(1, 80, (count,), generator=g)}


model = torchvision.models.detection.retinanet_resnet50_fpn(weights_backbone=None).cuda()
parts.train(
    model,
    parts.loader(
        sample, parts.batch_size(4), collate_fn=lambda rows: [list(each) for each in zip(*rows, strict=False)]
    ),
    lambda b: sum(model(*b).values()),
    torch.optim.SGD(model.parameters(), 1e-4, 0.9),
    torch.float16,
)
