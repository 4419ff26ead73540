"""Scratch tensors of the optimizer's update, which a fused kernel does without."""

from collections.abc import Iterator

from lightning_memviz.analysis.book import Book
from lightning_memviz.analysis.findings.what_if import Blocks, saving, without
from lightning_memviz.analysis.job import Batch, Job
from lightning_memviz.records import IN_OPTIMIZER, TEMPORARIES, Finding


def find(job: Job) -> Iterator[Finding]:
    if job.steady_worst is None or not (names := job.steady_worst.capture.setup.unfused_optimizers):
        return
    if (saved := saving(job, _fused)).matters():
        listed = " and ".join(dict.fromkeys(names))
        cause = "The peak falls in the optimizer's update, on top of its scratch tensors."
        yield saved.finding("optimizer_temporaries", "", cause, f"Pass fused=True to {listed}.")


def _fused(batch: Batch, book: Book) -> Blocks:
    return without(book, (book.category == TEMPORARIES) & (book.phase_at[book.born] == IN_OPTIMIZER))
