"""Activation checkpointing drops a block's activations, and computes them again in backward."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from statistics import mean

from typing_extensions import Self

from lightning_memviz.changes import flags
from lightning_memviz.changes.base import Change
from lightning_memviz.changes.checkpointing import segments
from lightning_memviz.changes.checkpointing.recomputing import checkpointed
from lightning_memviz.changes.checkpointing.segments import Segments
from lightning_memviz.changes.replaying import MIN_SHARE, advised_batches
from lightning_memviz.frameworks.base import Framework
from lightning_memviz.model.blocks import Blocks
from lightning_memviz.model.capture import Capture
from lightning_memviz.model.code import Code
from lightning_memviz.model.differences import Altered
from lightning_memviz.model.job import Job, TracedBatch
from lightning_memviz.model.labels import ACTIVATIONS, TRAIN
from lightning_memviz.model.names import is_within, parent_of
from lightning_memviz.model.script import Script
from lightning_memviz.model.view import TableView

_SWITCH = r"(use_|enable_)?(grad|gradient|activation|act)s?_?(checkpoint|ckpt)\w*(?<!kwargs)|use_checkpoint"


@dataclass(frozen=True)
class Checkpointing(Change):
    size: int  # of the activations
    peak: int
    segments: Segments
    idle_in: str | None = None  # a layer that has checkpointing switched on, and is in eval mode
    has_a_switch: bool = False  # the script or the model has one, which is for all blocks

    code = "activations_dominate"
    name = "checkpointing"
    adds_events = True
    may_alter = frozenset({Altered.OPERATORS, Altered.RUNNING_STATISTICS, Altered.RECOMPUTATION})

    @classmethod
    def for_job(cls, job: Job) -> Iterator[Self]:
        worst = _worst_in_training(job)
        if not worst or _most_activations(worst) < MIN_SHARE * worst.held:
            return
        if best := segments.best(worst):
            idle = worst.capture.setup.idle_checkpointing
            around = (each for each in idle if any(is_within(first, each) for first, *_ in best.layers))
            yield cls(_most_activations(worst), worst.held, best, next(around, None) or None)

    @classmethod
    def levels(cls, job: Job, script: Script) -> list[Self]:
        """Each level has one more block. Those of the stack with the most activations come first."""
        worst = _worst_in_training(job)
        if not worst or script.blocks.are_checkpointed:
            return []
        tree = worst.tree(ACTIVATIONS, maxima=True)
        held = {name: node.total_bytes for name in script.blocks.classes if (node := tree.find(name))}
        if len(held) < 2:
            return list(cls.for_job(job))

        def size_in_its_stack(name: str) -> float:
            return mean(size for other, size in held.items() if parent_of(other) == parent_of(name))

        blocks = [[name] for name in sorted(held, key=size_in_its_stack, reverse=True)]
        of_all = cls(_most_activations(worst), worst.held, Segments("each named", "", blocks))
        if script.blocks.own_switch or flags.switched_on(script, _SWITCH):
            return [replace(of_all, has_a_switch=True)]
        counts = range(1, len(blocks) + 1)
        return [replace(of_all, segments=Segments("each named", "", blocks[:count])) for count in counts]

    @property
    def location(self) -> str:
        return self.segments.location

    @property
    def number(self) -> int:
        return len(self.segments.layers)

    def replay(self, batch: TracedBatch, view: TableView) -> Blocks:
        return checkpointed(self.segments.layers, batch, view)

    def ways(self, script: Script, framework: Framework) -> list[Code]:
        found = flags.switched_on(script, _SWITCH)
        found.sort(key=lambda code: "activation" not in str(code[0]))  # transformers has deprecated its other name
        return [*found[:1], *framework.own_checkpointing(script), framework.once_built(script, self._code(script))]

    def has_worked(self, before: Capture, after: Capture) -> bool:
        old, new = (_worst_in_training(Job([each])) for each in (before, after))
        if not old or not new:
            return False
        return _saved_for_backward(new) < _saved_for_backward(old)

    def _code(self, script: Script) -> str:
        if self.segments.how == "sequential":
            layer, count = script.layer(self.segments.parent), len(self.segments.layers) + 1
            return (
                "from functools import partial\nfrom torch.utils.checkpoint import checkpoint_sequential\n"
                f"{layer}.forward = partial(checkpoint_sequential, list({layer}), {count}, use_reentrant=False)"
            )
        return (
            "from functools import partial\nfrom torch.utils.checkpoint import checkpoint\n"
            f"for block in {script.layers([name for name, *_ in self.segments.layers])}:\n"
            "    block.forward = partial(checkpoint, block.forward, use_reentrant=False)"
        )


def _worst_in_training(job: Job) -> TracedBatch | None:
    return next((batch for batch in advised_batches(job) if batch.trace.position.stage == TRAIN), None)


def _most_activations(batch: TracedBatch) -> int:
    return int(TableView(batch.table).category_totals[ACTIVATIONS].max())


def _saved_for_backward(batch: TracedBatch) -> float:
    """It is for each sample, since a smaller batch may have come with the change."""
    plan = batch.capture.setup.plan
    size = (plan and plan.job and plan.job.batch_size) or batch.trace.position.batch_size or 1
    return _most_activations(batch) / size
