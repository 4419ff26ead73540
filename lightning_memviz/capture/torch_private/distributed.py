"""Reads the process group, DDP and DTensor."""

import re
from typing import Any

import torch
from torch import Tensor

from lightning_memviz.capture.torch_private import Functions


def default_store() -> Any:
    return torch.distributed.distributed_c10d._get_default_store()


def ddp_bucket_sizes(ddp: Any) -> tuple[list[int], list[int]]:
    """Returns the sizes of the first buckets, and of the rebuilt ones once DDP has noted them. Their sums are equal."""
    data = ddp._get_ddp_logging_data()
    return _numbers(data.get("bucket_sizes", "")), _numbers(data.get("rebuilt_bucket_sizes", ""))


def _numbers(text: object) -> list[int]:
    return [int(digits) for digits in re.findall(r"\d+", str(text))]


def ddp_may_rebuild(ddp: Any) -> bool:
    return not ddp._has_rebuilt_buckets


def ddp_usage_map(ddp: Any) -> Tensor | None:
    found: Tensor | None = ddp.reducer._get_local_used_map()
    return found


def is_dtensor(tensor: Tensor) -> bool:
    return type(tensor).__name__ == "DTensor"


COLLECTIVES = Functions(
    ("torch.distributed._functional_collectives", "torch.distributed.tensor._collective_utils"),
    (
        "all_reduce",
        "all_gather_tensor",
        "all_gather_single",
        "reduce_scatter_tensor",
        "reduce_scatter_single",
        "all_to_all_single",
        "shard_dim_alltoall",
    ),
)
