"""These two changes shrink the optimizer's state."""

from collections.abc import Iterator
from dataclasses import dataclass

from typing_extensions import Self

from lightning_memviz.changes import flags
from lightning_memviz.changes.base import Change
from lightning_memviz.changes.blocks import with_scaled_state
from lightning_memviz.frameworks.base import Framework
from lightning_memviz.model.blocks import Blocks
from lightning_memviz.model.capture import Capture
from lightning_memviz.model.code import Code
from lightning_memviz.model.job import Job, TracedBatch
from lightning_memviz.model.labels import GRADIENTS, OPTIMIZER
from lightning_memviz.model.script import Script
from lightning_memviz.model.view import TableView

_SHARE_OF_ADAPTERS = 0.01  # of the weights, as with LoRA of a usual rank


@dataclass(frozen=True)
class EightBitOptimizer(Change):
    name = "eight_bit_optimizer"
    is_estimate = True
    changes_results = True

    @classmethod
    def for_job(cls, job: Job) -> Iterator[Self]:
        if not any("8bit" in name for name in job.captures[0].setup.optimizers):
            yield cls()

    @classmethod
    def levels(cls, job: Job, script: Script) -> list[Self]:
        """bitsandbytes cannot update the shards of FSDP2."""
        setup = job.captures[0].setup
        if (
            "bitsandbytes" not in script.installed
            or setup.is_sharded
            or not any("Adam" in each for each in setup.optimizers)
        ):
            return []
        return list(cls.for_job(job))

    def gives_way_to(self, names: set[str]) -> bool:
        return "sharding" in names

    def replay(self, batch: TracedBatch, view: TableView) -> Blocks:
        return with_scaled_state(view, {OPTIMIZER: 0.25}, update=0)

    def ways(self, script: Script, framework: Framework) -> list[Code]:
        return flags.switched_on(script, r"\w*8bit_adam\w*") + framework.eight_bit_optimizer(script)

    def has_worked(self, before: Capture, after: Capture) -> bool:
        states = [max(batch.by_category[OPTIMIZER] for batch in Job([each]).batches) for each in (before, after)]
        return states[1] < states[0]


@dataclass(frozen=True)
class Adapters(Change):
    """Freezes the model, and trains adapters such as LoRA."""

    is_estimate = True
    changes_results = True

    @classmethod
    def for_job(cls, job: Job) -> Iterator[Self]:
        yield cls()

    def replay(self, batch: TracedBatch, view: TableView) -> Blocks:
        factors = dict.fromkeys((OPTIMIZER, GRADIENTS), _SHARE_OF_ADAPTERS)
        return with_scaled_state(view, factors, update=_SHARE_OF_ADAPTERS)
