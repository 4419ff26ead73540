"""FSDP with the whole model in one unit gathers all of it at once."""

from collections.abc import Iterator

import numpy as np

from lightning_memviz.analysis.book import Book, ints
from lightning_memviz.analysis.findings.what_if import MIN_BYTES_OF_A_SETTING, Blocks, saving
from lightning_memviz.analysis.job import Batch, Job
from lightning_memviz.records import COMMUNICATION, PARAMETERS, Finding
from lightning_memviz.tree import MemoryTree
from lightning_memviz.units import format_size


def find(job: Job) -> Iterator[Finding]:
    worst = job.steady_worst
    if not worst or job.world_size == 1 or len(worst.capture.setup.fsdp_units) != 1:
        return
    model = _whole_model(job)
    gathered = model.total_bytes
    if not gathered or gathered <= worst.by_category[PARAMETERS]:
        return
    # The blocks are the children of the first layer that is not nearly all in one child.
    node = model
    while (largest := max(node.children.values(), key=lambda child: child.total_bytes, default=None)) and (
        largest.children and largest.total_bytes * 2 > gathered
    ):
        node = largest
    share = largest.total_bytes / gathered if largest else 1

    def wrapped(batch: Batch, book: Book) -> Blocks:
        """The running block and the one that is prefetched."""
        scale = np.where(book.category == COMMUNICATION, min(2 * share, 1), 1)
        return (book.size * scale).astype(np.int64), book.born, book.died

    if share <= 0.75 and gathered >= MIN_BYTES_OF_A_SETTING:
        saved = saving(job, wrapped)
        message = (
            f"FSDP wraps the model as one unit, so each rank gathers all {format_size(gathered)} of its parameters "
            "at once. Wrap each block: give FSDPStrategy an auto_wrap_policy, or call fully_shard on each."
        )
        estimate = f" With two blocks gathered at a time, that would save about {format_size(saved.size)} of the peak."
        unit = worst.capture.setup.fsdp_units[0]
        yield Finding("fsdp_single_unit", worst.rank, unit, gathered, message + (estimate if saved.size else ""))


def _whole_model(job: Job) -> MemoryTree:
    """The sharded parameters at full size. A rank's slice of a flat parameter shows only some of them."""
    sizes = {}
    for batch in job.worst_by_rank:
        ledger = batch.ledger
        for block in np.flatnonzero((ints(ledger.category) == PARAMETERS) & (ints(ledger.unsharded) > 0)).tolist():
            sizes[ledger.layers[ledger.layer[block]], ledger.tensors[ledger.tensor[block]]] = ledger.unsharded[block]
    tree = MemoryTree()
    for (layer, _), size in sizes.items():
        tree.add(layer, size)
    return tree
