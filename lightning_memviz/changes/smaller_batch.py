"""A smaller batch needs less for its activations. In training, more of them are accumulated for each update."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from typing_extensions import Self

from lightning_memviz.changes import flags
from lightning_memviz.changes.base import Change
from lightning_memviz.changes.blocks import optimizers_scratch, scaled, with_more_throughout
from lightning_memviz.changes.replaying import advised_batches
from lightning_memviz.frameworks.base import Framework
from lightning_memviz.model.blocks import Blocks
from lightning_memviz.model.capture import Capture
from lightning_memviz.model.code import Code, Setting, can_be_applied
from lightning_memviz.model.differences import Altered
from lightning_memviz.model.job import Job, TracedBatch
from lightning_memviz.model.labels import ACTIVATIONS, GRADIENTS, INPUTS, TEMPORARIES, TRAIN, VALIDATE
from lightning_memviz.model.script import Flag, Script
from lightning_memviz.model.view import TableView

_BATCH_SIZE = r"\w*(batch_?size|batch|(?<![a-z])bs)(_per_\w+|_train|_val|_eval|_test)?"
_ACCUMULATION = r"(?!eval)\w*(accum\w*|grad_acc\w*|update_freq)"
_OF_AN_EVALUATION = re.compile("val|test|sampl|infer")
_OF_ONE_GPU = re.compile("micro|device|gpu")
_MOST_PARTS = 4096


@dataclass(frozen=True)
class SmallerBatch(Change):
    size: int
    parts: int  # of the present batch
    world_size: int = 1

    name = "smaller_batch"
    is_estimate = True
    may_alter = frozenset(Altered) - {
        *(Altered.GROUPS, Altered.NOT_UPDATED, Altered.SCALED_GRADIENTS, Altered.ONE_SHARD, Altered.CARRIED_GRADIENTS),
        *(Altered.RUNNING_STATISTICS, Altered.RECOMPUTATION, Altered.SAVED_FILES, Altered.ONE_RANK),
    }

    @classmethod
    def for_job(cls, job: Job) -> Iterator[Self]:
        """Only a divisor keeps the number of samples for each update."""
        present = _training_size(job)
        for parts in range(2, min(present, _MOST_PARTS) + 1):
            if not present % parts:
                yield cls(present // parts, parts, job.world_size)

    @property
    def number(self) -> int:
        return self.size

    def replay(self, batch: TracedBatch, view: TableView) -> Blocks:
        """While batches accumulate, all gradients are held all the time."""
        if batch.trace.position.stage != TRAIN:
            return view.blocks
        is_gradient = view.blocks.category == GRADIENTS
        blocks = scaled(_with_a_share_of_the_batch(view, 1 / self.parts), is_gradient, 0)
        return with_more_throughout(blocks, view, view.blocks.lifetimes(is_gradient).peak())

    def ways(self, script: Script, framework: Framework) -> list[Code]:
        """Where nothing can accumulate, the batch is just smaller. The check then says so."""
        sizes = _flags_for(script, TRAIN, self.size * self.parts, self.size, self.world_size)
        sizes += framework.batch_size(script, TRAIN, self.size)
        count = script.accumulation * self.parts
        accumulations: list[Code] = [
            [Setting(flag, str(int(flag.value) * self.parts))]
            for flag in flags.named(script, _ACCUMULATION)
            if flag.value.isdecimal() and int(flag.value) and flag.takes_a_value
        ]
        accumulations += framework.accumulation(script, count)
        usable = next(filter(can_be_applied, accumulations), None)
        if usable is None and not any(map(can_be_applied, sizes)):
            usable = next(iter(accumulations), None)
        return [size + (usable or []) for size in sizes]

    def has_worked(self, before: Capture, after: Capture) -> bool:
        return _training_size(Job([after])) == self.size


@dataclass(frozen=True)
class SmallerEvaluationBatch(Change):
    size: int
    present: int
    world_size: int = 1

    name = "smaller_evaluation_batch"
    is_estimate = True
    may_alter = frozenset({Altered.OPERATORS})  # training may share the setting

    @classmethod
    def for_job(cls, job: Job) -> Iterator[Self]:
        return cls._of(_traced_size(job, None), job.world_size)

    @classmethod
    def levels(cls, job: Job, script: Script) -> list[Self]:
        return list(cls._of(script.batch_sizes.get(VALIDATE) or _traced_size(job, None), job.world_size))

    @classmethod
    def _of(cls, present: int, world_size: int) -> Iterator[Self]:
        for shift in range(1, present.bit_length()):
            yield cls(present >> shift, present, world_size)

    @property
    def number(self) -> int:
        return self.size

    def replay(self, batch: TracedBatch, view: TableView) -> Blocks:
        if batch.trace.position.stage == TRAIN:
            return view.blocks
        return _with_a_share_of_the_batch(view, self.size / self.present)

    def ways(self, script: Script, framework: Framework) -> list[Code]:
        by_flags = _flags_for(script, VALIDATE, self.present, self.size, self.world_size)
        return by_flags + framework.batch_size(script, VALIDATE, self.size)

    def has_worked(self, before: Capture, after: Capture) -> bool:
        is_smaller = _traced_size(Job([after]), None) < _traced_size(Job([before]), None)
        return is_smaller and _training_size(Job([after])) <= _training_size(Job([before]))


def _with_a_share_of_the_batch(view: TableView, share: float) -> Blocks:
    follows_the_batch = np.isin(view.blocks.category, (INPUTS, ACTIVATIONS, TEMPORARIES)) & ~optimizers_scratch(view)
    return scaled(view.blocks, follows_the_batch, share)


def _traced_size(job: Job, stage: str | None) -> int:
    """A stage of None stands for all but training."""
    positions = (batch.trace.position for batch in advised_batches(job))
    sizes = [each.batch_size or 1 for each in positions if (each.stage == TRAIN) == (stage == TRAIN)]
    return max(sizes, default=1)


def _training_size(job: Job) -> int:
    """A plan has the DataLoader's own figure. The first tensor of a batch may have a row for each box or token."""
    if job.plan and job.plan.job and job.plan.job.batch_size:
        return job.plan.job.batch_size
    return _traced_size(job, TRAIN)


def _flags_for(script: Script, stage: str, present: int, size: int, world_size: int) -> list[Code]:
    """A flag is likely if it has the present size, for one GPU or for all."""

    def is_of_the_stage(flag: Flag) -> bool:
        return bool(_OF_AN_EVALUATION.search(flag.name)) == (stage != TRAIN)

    found: list[Code] = []
    likely = [flag for flag in flags.named(script, _BATCH_SIZE) if is_of_the_stage(flag) and flag.takes_a_value]
    for flag in sorted(likely, key=lambda flag: not _OF_ONE_GPU.search(flag.name)):
        if flag.value in (str(present), str(present * world_size)):
            found.append([Setting(flag, str(int(flag.value) * size // present))])
    return found
