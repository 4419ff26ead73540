"""The previous step's gradients, still alive through the next forward."""

from collections.abc import Iterator

import numpy as np

from lightning_memviz.analysis.book import Book
from lightning_memviz.analysis.findings.what_if import Blocks, saving, without
from lightning_memviz.analysis.job import Batch, Job
from lightning_memviz.records import GRADIENTS, IN_BACKWARD, TRAIN, Finding


def find(job: Job) -> Iterator[Finding]:
    if (saved := saving(job, _freed_early)).matters():
        yield saved.finding(
            "stale_gradients",
            "",
            "The previous step's gradients stay alive through the next forward.",
            "Call optimizer.zero_grad() right after the update: in a LightningModule, override optimizer_step "
            "and do it after super().optimizer_step(...).",
        )


def _freed_early(batch: Batch, book: Book) -> Blocks:
    inherited = (book.category == GRADIENTS) & (book.born == 0)
    if batch.trace.position.stage != TRAIN:
        return without(book, inherited)
    # Those that live on into backward are being accumulated.
    backward = np.flatnonzero(book.phase_at == IN_BACKWARD)
    return without(book, inherited & (book.died <= (backward[0] if len(backward) else book.moments - 1)))
