"""DistributedDataParallel: a second copy of the gradients, in buckets."""

from functools import cached_property

from torch import nn
from torch.nn.parallel import DistributedDataParallel
from typing_extensions import override

from lightning_memviz.capture import torch_private
from lightning_memviz.capture.census import Census
from lightning_memviz.capture.strategies.base import Strategy
from lightning_memviz.events import Buckets
from lightning_memviz.records import BUCKETS, COMMUNICATION, Setup


class DDP(Strategy):
    @cached_property
    def _wrappers(self) -> list[DistributedDataParallel]:
        wrappers = (module for _, module in self.layers.modules if id(module) in self.layers.wrappers)
        return [module for module in wrappers if isinstance(module, DistributedDataParallel)]

    @property
    @override
    def applies(self) -> bool:
        return bool(self._wrappers)

    @override
    def claim_communication(self, census: Census) -> None:
        for ddp in self._wrappers:
            if (usage := torch_private.ddp_usage_map(ddp)) is not None:
                census.claim(usage, "", COMMUNICATION, "used_parameters")
            if ddp.gradient_as_bucket_view:
                for parameter in ddp.parameters():
                    if parameter.grad is not None and torch_private.is_view(parameter.grad):
                        census.claim(parameter.grad, "", COMMUNICATION, BUCKETS, whole=True)

    @override
    def buckets(self) -> Buckets:
        layouts = [(ddp, *torch_private.ddp_bucket_sizes(ddp)) for ddp in self._wrappers]
        return Buckets(
            device=str(self._wrappers[0].device),
            size=sum(sum(first) - _sparse_bytes(ddp) for ddp, first, _ in layouts),
            may_be_rebuilt=any(map(torch_private.ddp_may_rebuild, self._wrappers)),
            first_sizes=tuple(size for _, first, _ in layouts for size in first),
            rebuilt_sizes=tuple(size for _, _, rebuilt in layouts for size in rebuilt),
        )

    @override
    def describe(self, setup: Setup) -> None:
        setup.ddp_copies_gradients = not all(ddp.gradient_as_bucket_view for ddp in self._wrappers)


def _sparse_bytes(ddp: nn.Module) -> int:
    """A sparse gradient is listed as a bucket of its own, which holds nothing."""
    embeddings = (module for module in ddp.modules() if isinstance(module, nn.Embedding | nn.EmbeddingBag))
    return sum(each.weight.nbytes for each in embeddings if each.sparse and each.weight.requires_grad)
