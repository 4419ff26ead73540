"""DeepSpeed's buckets have a fixed size, which may be far more than all the gradients need."""

from collections.abc import Iterator

import numpy as np

from lightning_memviz.findings.what_if import MIN_BYTES_OF_A_SETTING, Remedy, scaled
from lightning_memviz.model.blocks import Blocks
from lightning_memviz.model.job import Job, TracedBatch
from lightning_memviz.model.labels import BUCKETS
from lightning_memviz.model.view import TableView

MIN_RATIO = 2


def remedies(job: Job) -> Iterator[Remedy]:
    if not job.steady_worst:
        return
    bucket, trained = job.steady_worst.capture.setup.bucket_elements, job.steady_worst.capture.setup.trained_elements
    if not trained or bucket < MIN_RATIO * trained:
        return

    def shrunk(batch: TracedBatch, view: TableView) -> Blocks:
        return scaled(view.blocks, (np.array(batch.table.tensors) == BUCKETS)[view.blocks.tensor], trained / bucket)

    cause = f"Each of DeepSpeed's buckets has room for {bucket:,} gradients, but the model has only {trained:,}."
    advice = f"Set reduce_bucket_size={trained} or less, in DeepSpeedStrategy or in its config."
    yield Remedy("oversized_buckets", "", cause, advice, shrunk, MIN_BYTES_OF_A_SETTING)
