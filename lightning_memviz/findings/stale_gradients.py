"""The previous step's gradients, still alive through the next forward."""

from collections.abc import Iterator

import numpy as np

from lightning_memviz.findings.what_if import saving
from lightning_memviz.model.blocks import Lifetimes
from lightning_memviz.model.job import Job, TracedBatch
from lightning_memviz.model.labels import GRADIENTS, IN_BACKWARD, TRAIN
from lightning_memviz.model.run import Finding
from lightning_memviz.model.view import TableView


def find(job: Job) -> Iterator[Finding]:
    if (saved := saving(job, _freed_early)).matters():
        yield saved.finding(
            "stale_gradients",
            "",
            "The previous step's gradients stay alive through the next forward.",
            "Call optimizer.zero_grad() right after the update: in a LightningModule, override optimizer_step "
            "and do it after super().optimizer_step(...).",
        )


def _freed_early(batch: TracedBatch, view: TableView) -> Lifetimes:
    inherited = (view.blocks.category == GRADIENTS) & (view.blocks.allocated_at == 0)
    if batch.trace.position.stage != TRAIN:
        return view.blocks.lifetimes(~inherited)
    # Those that live on into backward are being accumulated.
    backward = np.flatnonzero(view.phase_at == IN_BACKWARD)
    return view.blocks.lifetimes(
        ~(inherited & (view.blocks.freed_at <= (backward[0] if len(backward) else view.event_count - 1)))
    )
