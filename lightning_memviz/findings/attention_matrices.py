"""Attention that stores its square matrices, which a fused kernel never makes."""

import math
from collections.abc import Iterator
from pathlib import PurePath

import numpy as np

from lightning_memviz.findings.what_if import Remedy, advised_batches, described_as
from lightning_memviz.model.blocks import Blocks, Description
from lightning_memviz.model.job import Job, TracedBatch
from lightning_memviz.model.labels import ACTIVATIONS, TEMPORARIES
from lightning_memviz.model.view import TableView

MIN_LENGTH = 64
_FALLBACK = "safe_softmax"  # the operator of scaled_dot_product_attention's own slow path


def remedies(job: Job) -> Iterator[Remedy]:
    for batch in advised_batches(job)[:1]:
        if found := list(filter(_is_attention, batch.table.described())):
            largest = max(found, key=lambda each: math.prod(each.sizes))
            where = f" at {PurePath(largest.source).name}" if largest.source else ""
            cause = f"Attention keeps its {largest.shape} matrices{where}, which grow with the square of the length."
            advice = (
                "scaled_dot_product_attention fell back to its slow path. A fused kernel needs 4 dimensions and a "
                "mask that needs no gradient, and on the CPU no dropout."
                if largest.op == _FALLBACK
                else "Use torch.nn.functional.scaled_dot_product_attention. In transformers that is "
                'attn_implementation="sdpa", and in MultiheadAttention need_weights=False. '
                "On the CPU, dropout must be 0 for that."
            )
            yield Remedy("attention_matrices", largest.source, cause, advice, _fused)


def _is_attention(description: Description) -> bool:
    sizes = description.sizes
    return description.op in ("softmax", _FALLBACK) and len(sizes) > 2 and sizes[-1] == sizes[-2] >= MIN_LENGTH


def _fused(batch: TracedBatch, view: TableView) -> Blocks:
    """The heads may be folded into the batch's dimension. Scores that autograd never saw are known by their size."""
    matrices = {(each.sizes[-2:], math.prod(each.sizes)) for each in filter(_is_attention, view.table.described())}
    blocks = view.blocks
    square = described_as(view, lambda each: (each.sizes[-2:], math.prod(each.sizes)) in matrices)
    alike = np.isin(blocks.requested, blocks.requested[square]) & np.isin(blocks.layer, blocks.layer[square])
    unknown = described_as(view, lambda each: not each.shape)
    return blocks.select(~((square | (alike & unknown)) & np.isin(blocks.category, (ACTIVATIONS, TEMPORARIES))))
