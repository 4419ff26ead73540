"""DDP holds the gradients twice, unless they are views of its buckets."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from typing_extensions import Self

from lightning_memviz.changes.base import MIN_BYTES_OF_A_SETTING, Change
from lightning_memviz.changes.blocks import named, next_layer_change
from lightning_memviz.frameworks.base import Framework
from lightning_memviz.model.blocks import Blocks
from lightning_memviz.model.capture import Capture
from lightning_memviz.model.code import Code
from lightning_memviz.model.differences import Altered
from lightning_memviz.model.job import Job, TracedBatch
from lightning_memviz.model.labels import BUCKETS, GRADIENTS
from lightning_memviz.model.script import Script
from lightning_memviz.model.view import TableView


@dataclass(frozen=True)
class BucketViews(Change):
    code = "ddp_bucket_copy"
    name = "ddp_bucket_views"
    least_saving = MIN_BYTES_OF_A_SETTING
    may_alter = frozenset({Altered.CARRIED_GRADIENTS})

    @classmethod
    def for_job(cls, job: Job) -> Iterator[Self]:
        if job.steady_worst and job.steady_worst.capture.setup.ddp_copies_gradients:
            yield cls()

    def replay(self, batch: TracedBatch, view: TableView) -> Blocks:
        """A new gradient lives only until it is copied to its bucket, when its layer's backward ends."""
        blocks = view.blocks
        is_gradient, freed_at = blocks.category == GRADIENTS, blocks.freed_at.copy()
        freed_at[is_gradient] = next_layer_change(view, blocks.allocated_at[is_gradient])

        # While DDP rebuilds its buckets, the last step's gradients would still hold on to the old ones.
        rebuilt_at = blocks.allocated_at[named(view, BUCKETS)].max(initial=0)
        inherited = is_gradient & (blocks.allocated_at == 0)
        freed_at[inherited] = 0
        if rebuilt_at:
            freed_at[inherited] = np.minimum(blocks.freed_at[inherited], rebuilt_at + 1)
        return replace(blocks, freed_at=freed_at).select(freed_at > blocks.allocated_at)

    def ways(self, script: Script, framework: Framework) -> list[Code]:
        return [framework.bucket_views(script)]

    def has_worked(self, before: Capture, after: Capture) -> bool:
        return not after.setup.ddp_copies_gradients

    def gives_way_to(self, names: set[str]) -> bool:
        return "sharding" in names
