"""The optimizer's update has scratch tensors, which a fused kernel does without."""

from collections.abc import Iterator
from dataclasses import dataclass

from typing_extensions import Self

from lightning_memviz.changes.base import Change
from lightning_memviz.changes.blocks import optimizers_scratch, scaled
from lightning_memviz.changes.replaying import advised_batches
from lightning_memviz.frameworks.base import Framework
from lightning_memviz.model.blocks import Blocks
from lightning_memviz.model.capture import Capture
from lightning_memviz.model.code import Code
from lightning_memviz.model.differences import Altered
from lightning_memviz.model.job import Job, TracedBatch
from lightning_memviz.model.script import Script
from lightning_memviz.model.view import TableView


@dataclass(frozen=True)
class FusedOptimizer(Change):
    """Fuses the update. An optimizer that cannot be fused updates one weight at a time."""

    classes: list[str]
    have_foreach: bool = False
    can_fuse: bool = True

    code = "optimizer_temporaries"
    name = "fused_optimizer"
    may_alter = frozenset({Altered.SCALED_GRADIENTS, Altered.GROUPS})

    @classmethod
    def for_job(cls, job: Job) -> Iterator[Self]:
        for batch in advised_batches(job)[:1]:
            setup = batch.capture.setup
            if names := list(dict.fromkeys(setup.unfused_optimizers or setup.foreach_optimizers)):
                yield cls(names, bool(setup.foreach_optimizers), bool(setup.unfused_optimizers))

    def replay(self, batch: TracedBatch, view: TableView) -> Blocks:
        scratch = optimizers_scratch(view)
        if self.can_fuse:
            return view.blocks.select(~scratch)
        most = 2 * view.blocks.size[scratch].max(initial=0)  # the update of one weight has up to two scratch tensors
        now = view.blocks.lifetimes(scratch).peak()
        return scaled(view.blocks, scratch, min(most / max(now, 1), 1))

    def ways(self, script: Script, framework: Framework) -> list[Code]:
        values = {"fused": "True"}
        if not self.can_fuse:
            values = {"foreach": "False"}
        elif self.have_foreach:
            values["foreach"] = "None"
        return framework.optimizer_arguments(script, self.classes, values)

    def has_worked(self, before: Capture, after: Capture) -> bool:
        if self.can_fuse:
            return len(after.setup.unfused_optimizers) < len(before.setup.unfused_optimizers)
        return not after.setup.foreach_optimizers
