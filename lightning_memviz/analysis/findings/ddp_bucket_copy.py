"""DDP holds the gradients twice, unless they are views of its buckets."""

from collections.abc import Iterator

import numpy as np

from lightning_memviz.analysis.book import Book
from lightning_memviz.analysis.findings.what_if import MIN_BYTES_OF_A_SETTING, Blocks, saving
from lightning_memviz.analysis.job import Batch, Job
from lightning_memviz.records import BUCKETS, GRADIENTS, Finding


def find(job: Job) -> Iterator[Finding]:
    if not job.steady_worst or not job.steady_worst.capture.setup.ddp_copies_gradients:
        return
    if (saved := saving(job, _as_views)).matters(MIN_BYTES_OF_A_SETTING):
        cause = "DDP keeps a second copy of the gradients in its buckets."
        advice = "Pass gradient_as_bucket_view=True to DDPStrategy."
        yield saved.finding("ddp_bucket_copy", "", cause, advice)


def _as_views(batch: Batch, book: Book) -> Blocks:
    """A new gradient lives only until it is copied to its bucket, when its layer's backward ends."""
    gradient, died = book.category == GRADIENTS, book.died.astype(float)
    layer_ends = np.append(np.flatnonzero(np.diff(book.layer_at)) + 1, book.moments)
    died[gradient] = layer_ends[np.searchsorted(layer_ends, book.born[gradient], side="right")]

    # While DDP rebuilds its buckets, the last step's gradients would still hold on to the old ones.
    tensors = batch.ledger.tensors
    rebuilt = book.born[book.tensor == tensors.index(BUCKETS)].max(initial=0) if BUCKETS in tensors else 0
    inherited = gradient & (book.born == 0)
    died[inherited] = np.minimum(book.died[inherited], rebuilt + 0.5 if rebuilt else 0)
    kept = died > book.born
    return book.size[kept], book.born[kept], died[kept]
