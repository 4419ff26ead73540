"""A framework may gather the predictions of a whole evaluation on the device."""

from dataclasses import dataclass

from typing_extensions import Self

from lightning_memviz.changes.base import Change
from lightning_memviz.changes.blocks import scaled
from lightning_memviz.changes.replaying import advised_batches
from lightning_memviz.frameworks.base import Framework
from lightning_memviz.model.blocks import Blocks
from lightning_memviz.model.code import Code
from lightning_memviz.model.job import Job, TracedBatch
from lightning_memviz.model.labels import OTHER, RETAINED, TRAIN
from lightning_memviz.model.script import Script
from lightning_memviz.model.view import TableView


@dataclass(frozen=True)
class PredictionsOnTheCpu(Change):
    name = "predictions_on_the_cpu"
    is_estimate = True

    @classmethod
    def levels(cls, job: Job, script: Script) -> list[Self]:
        evaluates = any(batch.trace.position.stage != TRAIN for batch in advised_batches(job))
        if evaluates and script.settings.get("gathers_predictions"):
            return [cls()]
        return []

    def replay(self, batch: TracedBatch, view: TableView) -> Blocks:
        blocks = view.blocks
        if batch.trace.position.stage == TRAIN:
            return blocks
        return scaled(
            blocks, (blocks.allocated_at == 0) & ((blocks.category == RETAINED) | (blocks.category == OTHER)), 0
        )

    def ways(self, script: Script, framework: Framework) -> list[Code]:
        return framework.predictions_on_the_cpu(script)
