"""FSDP with the whole model in one unit gathers all of it at once."""

from collections.abc import Iterator
from dataclasses import dataclass

from lightning_memviz.changes.base import MIN_BYTES_OF_A_SETTING, Change
from lightning_memviz.changes.blocks import scaled
from lightning_memviz.changes.replaying import saving
from lightning_memviz.model.blocks import Blocks
from lightning_memviz.model.findings import Finding
from lightning_memviz.model.job import Job, TracedBatch
from lightning_memviz.model.labels import COMMUNICATION, PARAMETERS
from lightning_memviz.model.tree import MemoryTree
from lightning_memviz.model.view import TableView


@dataclass(frozen=True)
class SingleUnit:
    gathered: int
    saving: int  # with two blocks gathered at a time


@dataclass(frozen=True)
class _GatherTwoBlocks(Change):
    """FSDP gathers the running block and the one that is prefetched."""

    share: float  # of the weights, in one block

    def replay(self, batch: TracedBatch, view: TableView) -> Blocks:
        return scaled(view.blocks, view.blocks.category == COMMUNICATION, min(2 * self.share, 1))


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
    if share <= 0.75 and gathered >= MIN_BYTES_OF_A_SETTING:
        details = SingleUnit(gathered, saving(job, _GatherTwoBlocks(share)).size)
        yield Finding("fsdp_single_unit", worst.rank, worst.capture.setup.fsdp_units[0], gathered, details)


def _whole_model(job: Job) -> MemoryTree:
    """The sharded parameters at full size. A rank's slice of a flat parameter shows only some of them."""
    sizes = {}
    for batch in job.worst_by_rank:
        table, blocks = batch.table, batch.table.blocks
        shards = blocks.select((blocks.category == PARAMETERS) & (blocks.unsharded_size > 0))
        for layer, tensor, size in zip(shards.layer, shards.tensor, shards.unsharded_size.tolist(), strict=True):
            sizes[table.layers[layer], table.tensors[tensor]] = size
    tree = MemoryTree()
    for (layer, _), size in sizes.items():
        tree.add(layer, size)
    return tree
