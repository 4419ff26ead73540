"""Scratch tensors of the optimizer's update, which a fused kernel does without."""

from collections.abc import Iterator

from lightning_memviz.findings.what_if import saving
from lightning_memviz.model.blocks import Lifetimes
from lightning_memviz.model.job import Job, TracedBatch
from lightning_memviz.model.labels import IN_OPTIMIZER, TEMPORARIES
from lightning_memviz.model.run import Finding
from lightning_memviz.model.view import TableView


def find(job: Job) -> Iterator[Finding]:
    if job.steady_worst is None or not (names := job.steady_worst.capture.setup.unfused_optimizers):
        return
    if (saved := saving(job, _fused)).matters():
        listed = " and ".join(dict.fromkeys(names))
        cause = "The peak falls in the optimizer's update, on top of its scratch tensors."
        yield saved.finding("optimizer_temporaries", "", cause, f"Pass fused=True to {listed}.")


def _fused(batch: TracedBatch, view: TableView) -> Lifetimes:
    return view.blocks.lifetimes(
        ~((view.blocks.category == TEMPORARIES) & (view.phase_at[view.blocks.allocated_at] == IN_OPTIMIZER))
    )
