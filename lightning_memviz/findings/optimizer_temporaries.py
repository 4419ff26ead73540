"""Scratch tensors of the optimizer's update, which a fused kernel does without."""

from collections.abc import Iterator

from lightning_memviz.findings.what_if import Remedy, optimizers_scratch
from lightning_memviz.model.blocks import Blocks
from lightning_memviz.model.job import Job, TracedBatch
from lightning_memviz.model.view import TableView


def remedies(job: Job) -> Iterator[Remedy]:
    if job.steady_worst is None or not (names := job.steady_worst.capture.setup.unfused_optimizers):
        return
    cause = "The peak falls in the optimizer's update, on top of its scratch tensors."
    yield Remedy(
        "optimizer_temporaries", "", cause, f"Pass fused=True to {' and '.join(dict.fromkeys(names))}.", _fused
    )


def _fused(batch: TracedBatch, view: TableView) -> Blocks:
    return view.blocks.select(~optimizers_scratch(view))
