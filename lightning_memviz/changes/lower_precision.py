"""Numbers of 16 bits take half the memory."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from typing_extensions import Self

from lightning_memviz.changes import flags
from lightning_memviz.changes.base import Change
from lightning_memviz.changes.blocks import described_as, optimizers_scratch, scaled, with_more_throughout
from lightning_memviz.changes.replaying import advised_batches
from lightning_memviz.frameworks.base import Framework
from lightning_memviz.model.blocks import Blocks, Mask
from lightning_memviz.model.capture import Capture
from lightning_memviz.model.code import Code
from lightning_memviz.model.job import Job, TracedBatch
from lightning_memviz.model.labels import ACTIVATIONS, OTHER, PARAMETERS, TEMPORARIES
from lightning_memviz.model.script import Script
from lightning_memviz.model.view import TableView

_FIRST_WITH_BFLOAT16 = 80  # compute capability
_LEAST_SHARE = 0.25  # of the weights that must be in float32. Adapters and norms alone are not worth a change.
_HALVES = {"bfloat16", "float16"}


@dataclass(frozen=True)
class LowerPrecision(Change):
    precision: str  # as Lightning writes it

    name = "lower_precision"
    is_estimate = True
    changes_results = True

    @classmethod
    def for_job(cls, job: Job) -> Iterator[Self]:
        for batch in advised_batches(job)[:1]:
            view, card = TableView(batch.table), batch.capture.setup.card
            weights = np.where(view.blocks.category == PARAMETERS, view.blocks.size, 0)
            if weights[_is_float32(view)].sum() < _LEAST_SHARE * weights.sum():
                return
            has_bfloat16 = not card or card.capability >= _FIRST_WITH_BFLOAT16
            if not _has_halves(view):
                yield cls("bf16-mixed" if has_bfloat16 else "16-mixed")
            if has_bfloat16:
                yield cls("bf16-true")

    def replay(self, batch: TracedBatch, view: TableView) -> Blocks:
        if self.precision.endswith("true"):
            return scaled(view.blocks, _is_float32(view), 0.5)
        is_computed = np.isin(view.blocks.category, (ACTIVATIONS, TEMPORARIES)) & ~optimizers_scratch(view)
        blocks = scaled(view.blocks, _is_float32(view) & is_computed, 0.5)
        if batch.capture.setup.fsdp_units:  # it gathers them in that precision
            return blocks
        casts = int(blocks.size[blocks.category == PARAMETERS].sum()) // 2
        return with_more_throughout(blocks, view, casts)

    def ways(self, script: Script, framework: Framework) -> list[Code]:
        by_flags = flags.set_to(script, r"trainer\.precision", [self.precision])
        if self.precision.endswith("mixed"):
            short, long = ("bf16", "bfloat16") if self.precision.startswith("bf16") else ("fp16", "float16")
            by_flags += flags.set_to(script, "mixed_precision", [short])
            by_flags += flags.set_to(script, "precision", [self.precision, f"amp_{short}", short, long])
            by_flags += flags.switched_on(script, f"(use_|enable_)?({short}|amp|autocast)")
            by_flags += flags.set_to(script, "dtype", [long, short])
        else:
            by_flags += flags.set_to(script, "precision", [self.precision, "pure_bf16"])
        return by_flags + framework.precision(script, self.precision)

    def has_worked(self, before: Capture, after: Capture) -> bool:
        job = after.setup.plan and after.setup.plan.job
        if not job:
            return False
        return (job.weights_dtype if self.precision.endswith("true") else job.compute_dtype) in _HALVES


def _has_halves(view: TableView) -> bool:
    return any(each.dtype in _HALVES for each in view.table.described())


def _is_float32(view: TableView) -> Mask:
    """Only the blocks at the peak have a dtype. The others are taken to be like the activations there."""
    dtypes = {"float32"}
    if not _has_halves(view):
        dtypes.add("")
    found: Mask = described_as(view, lambda each: each.dtype in dtypes) & (view.blocks.category != OTHER)
    return found | optimizers_scratch(view)
