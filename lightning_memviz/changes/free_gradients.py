"""The previous step's gradients often stay alive through the next forward."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from typing_extensions import Self

from lightning_memviz.changes.base import Change
from lightning_memviz.changes.blocks import in_untrained_layers
from lightning_memviz.frameworks.base import Framework
from lightning_memviz.model.blocks import Blocks
from lightning_memviz.model.code import Code
from lightning_memviz.model.differences import Altered
from lightning_memviz.model.job import Job, TracedBatch
from lightning_memviz.model.labels import GRADIENTS, IN_BACKWARD, TRAIN
from lightning_memviz.model.script import Script
from lightning_memviz.model.view import TableView


@dataclass(frozen=True)
class FreeGradientsEarly(Change):
    """Frees the gradients right after the update, so that the next forward does not hold them."""

    code = "stale_gradients"
    name = "free_gradients"
    may_alter = frozenset({Altered.CARRIED_GRADIENTS, Altered.LOST_GRADIENTS, Altered.READERS})

    @classmethod
    def for_job(cls, job: Job) -> Iterator[Self]:
        yield cls()

    def replay(self, batch: TracedBatch, view: TableView) -> Blocks:
        inherited = (view.blocks.category == GRADIENTS) & (view.blocks.allocated_at == 0)
        inherited &= ~in_untrained_layers(batch, view)  # the optimizer does not drop their gradients
        if batch.trace.position.stage != TRAIN:
            return view.blocks.select(~inherited)
        # Those that live on into backward are being accumulated.
        backward = np.flatnonzero(view.phase_at == IN_BACKWARD).min(initial=view.event_count - 1)
        return view.blocks.select(~(inherited & (view.blocks.freed_at <= backward)))

    def ways(self, script: Script, framework: Framework) -> list[Code]:
        return [framework.free_gradients(script)]
