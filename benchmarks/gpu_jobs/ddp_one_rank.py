"""DDP on one rank over NCCL, with synchronised batch norm."""

import parts
import torch
import torch.distributed as dist
import torch.nn.functional as F
import torchvision
from torch import nn

dist.init_process_group("nccl", rank=0, world_size=1, store=dist.HashStore())
model = nn.parallel.DistributedDataParallel(
    nn.SyncBatchNorm.convert_sync_batchnorm(torchvision.models.densenet121()).cuda()
)
parts.train(
    model,
    parts.loader(parts.image(), parts.batch_size(64)),
    lambda b: F.cross_entropy(model(b[0]), b[1]),
    dtype=torch.bfloat16,
)
dist.destroy_process_group()
