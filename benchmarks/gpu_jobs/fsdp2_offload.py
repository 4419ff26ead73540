"""FSDP2 on one rank over NCCL, with mixed precision and its shards on the host."""

import parts
import torch
import torch.distributed as dist
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from transformers import LlamaConfig

dist.init_process_group("cpu:gloo,cuda:nccl", rank=0, world_size=1, store=dist.HashStore())
model = parts.language_model(LlamaConfig(**parts.SMALL_LM), torch.float32)
for unit in (*model.model.layers, model):
    fully_shard(unit, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32), offload_policy=CPUOffloadPolicy())
parts.train(
    model,
    parts.loader(lambda g: parts.words(1024, 1024, g), parts.batch_size(8), 5),
    lambda x: model(input_ids=x, labels=x).loss,
)
dist.destroy_process_group()
