"""These operators count their result on the device, out of our sight. So each is redone here, with its allocations."""

import math
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from lightning_memviz import patching
from lightning_memviz.plan.worker.torch_private import dispatcher

if TYPE_CHECKING:
    from lightning_memviz.plan.worker.values.kernels import Kernels

_BOXES_A_WORD = 64  # in the mask of overlaps that `nms` makes


def replace_them(kernels: "Kernels") -> None:
    dispatcher.replace_kernel("aten::_coalesce", "SparseCUDA", lambda sparse: _coalesce(kernels, sparse))

    def replace_nms() -> None:
        dispatcher.replace_kernel("torchvision::nms", "CUDA", lambda *args: _nms(kernels, *args))

    patching.when_imported("torchvision", replace_nms)


def _coalesce(kernels: "Kernels", sparse: Tensor) -> Tensor:
    indices, values = dispatcher.parts_of(sparse)
    stored = len(values)
    # The flat indices, their first order and the start of each run stay until the end. The sort needs two more.
    scratch = [indices.new_empty(stored) for _ in range(3)]
    indices.new_empty(2 * stored)
    count = min(stored, math.prod(sparse.shape[: len(indices)]))
    known = kernels.values_for_a_size(indices)
    if known is not None:
        flat = torch.zeros(stored, dtype=torch.long, device="cpu")
        for size, row in zip(sparse.shape, known.expand(indices.shape), strict=False):
            flat = flat * size + row
        count = len(flat.unique())
    new_values = values.new_empty(count, *values.shape[1:])
    new_indices = scratch[0][None, :count]
    if len(indices) > 1:
        new_indices = indices.new_empty(len(indices), count)
    return torch.sparse_coo_tensor(new_indices, new_values, sparse.shape, is_coalesced=True, check_invariants=False)


def _nms(kernels: "Kernels", boxes: Tensor, scores: Tensor, threshold: float) -> Tensor:
    """It keeps all boxes, unless they are known."""
    order = scores.sort(descending=True, stable=True).indices
    scratch = [boxes.index_select(0, order), order.new_empty(len(boxes) * math.ceil(len(boxes) / _BOXES_A_WORD))]
    known = [kernels.values_for_a_size(each) for each in (boxes, scores)]
    kept = torch.arange(len(boxes), device="cpu")
    if known[0] is not None and known[1] is not None:
        kept = torch.ops.torchvision.nms(
            known[0].expand(boxes.shape).float(), known[1].expand(scores.shape).float(), threshold
        )
    result = kept.to(boxes.device)
    del scratch
    return result
