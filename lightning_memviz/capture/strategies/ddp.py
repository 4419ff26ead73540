"""DistributedDataParallel keeps a second copy of the gradients in buckets. They are in C++, where no scan sees them."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from typing_extensions import override

from lightning_memviz.capture.calls import CallTracer
from lightning_memviz.capture.scan.result import ScanResult
from lightning_memviz.capture.strategies.base import Strategy
from lightning_memviz.capture.torch_private.distributed import ddp_bucket_sizes, ddp_may_rebuild, ddp_usage_map
from lightning_memviz.capture.torch_private.tensors import is_view
from lightning_memviz.model.blocks import Ints
from lightning_memviz.model.capture import Setup
from lightning_memviz.model.labels import BUCKETS, COMMUNICATION
from lightning_memviz.replay.draft import Draft, DraftBlocks

_MAX_DISTANCE = 2  # in blocks, between two buckets that count as allocated in a row


class _Buckets(NamedTuple):
    """These are the buckets as DDP describes them at the start of the batch.

    DDP rebuilds them once, usually in the second batch.
    """

    device: str
    total: int
    first_sizes: list[int]
    rebuilt_sizes: list[int]  # empty until DDP has noted them
    may_be_rebuilt: bool


class DDP(Strategy):
    lightning_name = "DDPStrategy"
    title = "DDP"
    _buckets: _Buckets

    @property
    def _wrappers(self) -> list[DistributedDataParallel]:
        if not self.layers.wrappers:
            return []
        wrappers = (module for _, module in self.layers.modules if id(module) in self.layers.wrappers)
        return [module for module in wrappers if isinstance(module, DistributedDataParallel)]

    @property
    @override
    def applies(self) -> bool:
        return bool(self._wrappers)

    @override
    def describe(self, setup: Setup) -> None:
        setup.ddp_copies_gradients = not all(ddp.gradient_as_bucket_view for ddp in self._wrappers)

    @override
    def claim_communication(self, result: ScanResult) -> None:
        for ddp in self._wrappers:
            usage = ddp_usage_map(ddp)
            if usage is not None:
                result.claim(usage, "", COMMUNICATION, "used_parameters")
            if ddp.gradient_as_bucket_view:
                for parameter in ddp.parameters():
                    if parameter.grad is not None and is_view(parameter.grad):
                        result.claim(parameter.grad, "", COMMUNICATION, BUCKETS, whole=True)

    @override
    def before_batch(self, calls: CallTracer) -> None:
        wrappers = self._wrappers
        first_sizes: list[int] = []
        rebuilt_sizes: list[int] = []
        for ddp in wrappers:
            first, rebuilt = ddp_bucket_sizes(ddp)
            first_sizes += first
            rebuilt_sizes += rebuilt
        self._buckets = _Buckets(
            device=str(wrappers[0].device),
            total=sum(first_sizes) - sum(map(_sparse_bytes, wrappers)),
            first_sizes=first_sizes,
            rebuilt_sizes=rebuilt_sizes,
            may_be_rebuilt=any(map(ddp_may_rebuild, wrappers)),
        )

    @override
    def repair(self, draft: Draft) -> None:
        if draft.device == self._buckets.device:
            _add_buckets(draft, self._buckets)
        super().repair(draft)


def _sparse_bytes(ddp: nn.Module) -> int:
    """Returns the bytes of the sparse embeddings.

    A sparse gradient is listed as a bucket of its own, which holds nothing.
    """
    embeddings = (module for module in ddp.modules() if isinstance(module, nn.Embedding | nn.EmbeddingBag))
    return sum(each.weight.nbytes for each in embeddings if each.sparse and each.weight.requires_grad)


def _add_buckets(draft: Draft, buckets: _Buckets) -> None:
    blocks = draft.blocks
    # With `gradient_as_bucket_view`, a scan does find the buckets, through the gradients.
    scanned = _named_buckets(draft)
    scanned_at_start = scanned[blocks.allocated_at[scanned] == 0]
    missing = buckets.total - int(blocks.requested[scanned_at_start].sum())
    if missing <= 0:
        return
    rebuilt = []
    if buckets.may_be_rebuilt:
        rebuilt = _find_rebuilt(draft, buckets.total)
    if draft.is_exact:
        at_start = _find_among_unnamed(draft, buckets, missing)
    else:  # one block stands for them all, also for those that a later scan finds
        scanned_later = scanned[blocks.from_scan[scanned] & (blocks.allocated_at[scanned] > 0)]
        blocks.size[scanned_later] = 0
        freed_at = draft.event_count
        if rebuilt:
            freed_at = int(blocks.allocated_at[rebuilt[0]])
        draft.blocks = blocks.followed_by(DraftBlocks.of(size=[missing], freed_at=[freed_at], from_scan=[True]))
        at_start = [len(blocks.size)]
    for block in at_start + rebuilt:
        draft.name(block, COMMUNICATION, BUCKETS)


def _named_buckets(draft: Draft) -> Ints:
    found = []
    for block, slices in draft.names.items():
        if slices[0].category == COMMUNICATION and slices[0].tensor == BUCKETS:
            found.append(block)
    return np.array(found, dtype=np.int64)


def _find_among_unnamed(draft: Draft, buckets: _Buckets, missing: int) -> list[int]:
    """Returns the old blocks that are buckets. Blocks with a size that DDP lists come first, and then the largest."""
    sizes = draft.blocks.requested.tolist()
    listed = {*buckets.first_sizes, *buckets.rebuilt_sizes}
    outdated = []
    if not buckets.may_be_rebuilt:
        outdated = [*buckets.first_sizes]  # NCCL may hold on to these for a while
    candidates = np.flatnonzero(draft.unnamed() & (draft.blocks.allocated_at == 0)).tolist()
    found = []
    for block in sorted(candidates, key=lambda block: (sizes[block] in listed, sizes[block]), reverse=True):
        if sizes[block] <= missing:
            missing -= sizes[block]
            found.append(block)
        elif sizes[block] in outdated:
            outdated.remove(sizes[block])
            found.append(block)
    return found


def _find_rebuilt(draft: Draft, total: int) -> list[int]:
    """Returns the blocks of the rebuilt buckets.

    New buckets are allocated in a row, have no owner, outlive the batch, and add up to the size of the old.
    """
    blocks = draft.blocks
    sizes = blocks.requested.tolist()
    ownerless = draft.unnamed()
    ownerless[_named_buckets(draft)] = True
    candidates = np.flatnonzero(ownerless & draft.outlives_batch() & ~blocks.from_scan & ~blocks.is_result).tolist()
    first = 0
    size = 0  # of the candidates from `first` to `last`
    for last, block in enumerate(candidates):
        size += sizes[block]
        while size > total:
            size -= sizes[candidates[first]]
            first += 1
        row: list[int] = candidates[first : last + 1]
        if size == total and all(later - earlier <= _MAX_DISTANCE for earlier, later in pairwise(row)):
            return row
    return []
