"""DDP holds the gradients twice, unless they are views of its buckets."""

from collections.abc import Iterator

import numpy as np

from lightning_memviz.findings.what_if import MIN_BYTES_OF_A_SETTING, saving
from lightning_memviz.model.blocks import Lifetimes
from lightning_memviz.model.job import Job, TracedBatch
from lightning_memviz.model.labels import BUCKETS, GRADIENTS
from lightning_memviz.model.run import Finding
from lightning_memviz.model.view import TableView


def find(job: Job) -> Iterator[Finding]:
    if not job.steady_worst or not job.steady_worst.capture.setup.ddp_copies_gradients:
        return
    if (saved := saving(job, _as_views)).matters(MIN_BYTES_OF_A_SETTING):
        cause = "DDP keeps a second copy of the gradients in its buckets."
        advice = "Pass gradient_as_bucket_view=True to DDPStrategy."
        yield saved.finding("ddp_bucket_copy", "", cause, advice)


def _as_views(batch: TracedBatch, view: TableView) -> Lifetimes:
    """A new gradient lives only until it is copied to its bucket, when its layer's backward ends."""
    gradient, freed_at = view.blocks.category == GRADIENTS, view.blocks.freed_at.astype(float)
    layer_ends = np.append(np.flatnonzero(np.diff(view.layer_at)) + 1, view.event_count)
    freed_at[gradient] = layer_ends[np.searchsorted(layer_ends, view.blocks.allocated_at[gradient], side="right")]

    # While DDP rebuilds its buckets, the last step's gradients would still hold on to the old ones.
    tensors = batch.table.tensors
    rebuilt = (
        view.blocks.allocated_at[view.blocks.tensor == tensors.index(BUCKETS)].max(initial=0)
        if BUCKETS in tensors
        else 0
    )
    inherited = gradient & (view.blocks.allocated_at == 0)
    freed_at[inherited] = np.minimum(view.blocks.freed_at[inherited], rebuilt + 0.5 if rebuilt else 0)
    kept = freed_at > view.blocks.allocated_at
    return Lifetimes(view.blocks.size[kept], view.blocks.allocated_at[kept], freed_at[kept])
