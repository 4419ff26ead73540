"""The changes that bring the peak under a budget, replayed together."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np

from lightning_memviz.findings import remedies_for
from lightning_memviz.findings.estimates import is_float32, scaling, sharded, smaller_batch
from lightning_memviz.findings.failed_batch import until_the_failure
from lightning_memviz.findings.what_if import (
    Change,
    Remedy,
    advised_batches,
    combined,
    scaled,
)
from lightning_memviz.model.failure import IdleMemory
from lightning_memviz.model.job import Job, TracedBatch
from lightning_memviz.model.labels import (
    ALARMS,
    BUFFERS,
    GRADIENTS,
    OPTIMIZER,
    PARAMETERS,
    TRAIN,
)
from lightning_memviz.model.view import TableView

_STATE = (PARAMETERS, BUFFERS, GRADIENTS, OPTIMIZER)
_LEAST_GAIN = 0.005  # of the peak, for a change to be worth a step
_MOST_SHARDS = 1024
_ways: "weakref.WeakKeyDictionary[Job, Budget | None]" = weakref.WeakKeyDictionary()


class BudgetStep(NamedTuple):
    remedy: Remedy
    peak_bytes: int  # with this change and all before it


class LargerChange(NamedTuple):
    kind: Literal["smaller batch", "bfloat16", "sharding", "8-bit state", "adapters"]
    number: int = 0  # of samples in a batch, or of GPUs
    accumulated: int = 0  # batches


class Estimate(NamedTuple):
    """A larger change, on top of all steps. Its peak is only arithmetic."""

    change: LargerChange
    peak_bytes: int


@dataclass
class Budget:
    budget_bytes: int
    peak_bytes: int  # of the traced batches, as they are
    steps: list[BudgetStep]
    state_bytes: int  # weights, gradients and optimizer state
    estimates: list[Estimate]

    @property
    def floor_bytes(self) -> int:
        return self.steps[-1].peak_bytes if self.steps else self.peak_bytes

    @property
    def is_reached(self) -> bool:
        return self.floor_bytes <= self.budget_bytes


def reach(job: Job, budget: int) -> Budget:
    batches = advised_batches(job) or [job.measured_worst("the run")]

    # No saving is claimed for the end of an epoch.
    ends = (each for each in job.batches if each.trace.is_epoch_end and each.table.device == batches[0].table.device)
    fixed = max((each.held for each in ends), default=0)

    def peak_with(remedies: Sequence[Remedy], *estimated: Change) -> int:
        return max(fixed, *(peak_after(batch, remedies, estimated) for batch in batches))

    chosen = _choose(list(remedies_for(job)), budget, peak_with)
    steps = [BudgetStep(each, peak_with(chosen[: n + 1])) for n, each in enumerate(chosen)]
    views = (TableView(batch.table) for batch in batches)
    state = max(view.blocks.lifetimes(np.isin(view.blocks.category, _STATE)).peak() for view in views)
    found = Budget(budget, max(fixed, batches[0].held), steps, state, [])
    if not found.is_reached:
        estimates = _estimates(job, batches[0], budget, lambda estimated: peak_with(chosen, estimated))
        found.estimates = [each for each in estimates if each.peak_bytes < (1 - _LEAST_GAIN) * found.floor_bytes]
    return found


def peak_after(batch: TracedBatch, remedies: Sequence[Remedy], estimated: Sequence[Change]) -> int:
    blocks = combined(remedies)(batch, TableView(batch.table))
    for change in estimated:  # it keeps each block, so the exact lifetimes still hold
        blocks = replace(blocks, size=change(batch, TableView(replace(batch.table, blocks=blocks))).size)
    return blocks.lifetimes().peak()


def to_fit(job: Job) -> Budget | None:
    """For a plan that does not fit, or a run that ran out of memory with no leak and no fragmentation to blame."""
    if job not in _ways:  # the summary, the log and the page all ask
        _ways[job] = _to_fit(job)
    return _ways[job]


def _to_fit(job: Job) -> Budget | None:
    setup = job.captures[0].setup
    if (plan := job.plan) and not job.failure:
        is_wanted = not plan.fits and not plan.is_verbatim and advised_batches(job)
        return reach(job, max((setup.capacity_bytes or 0) - plan.safe_allowance_bytes, 0)) if is_wanted else None
    failure = job.failure
    if not failure or failure.verbatim or not (size := failure.allocation.size):
        return None
    idle = failure.idle or IdleMemory(0, 0, False, False)
    lacking = size - idle.free - idle.unused * (idle.unused + idle.free < size)
    advised = until_the_failure(job) or job
    batches = advised_batches(advised)
    leaks = any(finding.code in ALARMS for capture in job.captures for finding in capture.findings)
    if (
        idle.is_to_blame
        or failure.allocation.is_a_retry
        or lacking <= 0
        or leaks
        or not batches
        or batches[0].table.device != failure.allocation.device
    ):
        return None
    return reach(advised, batches[0].held - lacking) if lacking < batches[0].held else None


def _choose(left: list[Remedy], budget: int, peak_with: Callable[[Sequence[Remedy]], int]) -> list[Remedy]:
    """The largest gain first. A change that gains nothing yet may be needed for another to gain, so all are tried."""
    chosen: list[Remedy] = []
    peak = peak_with(chosen)
    least_gain = _LEAST_GAIN * peak
    while left and peak > budget:
        peak, best = min((peak_with([*chosen, remedy]), index) for index, remedy in enumerate(left))
        chosen.append(left.pop(best))
    allowed = budget if peak <= budget else peak + least_gain
    for remedy in reversed(chosen.copy()):
        if peak_with(others := [each for each in chosen if each is not remedy]) <= allowed:
            chosen = others
    return chosen


def _estimates(job: Job, worst: TracedBatch, budget: int, peak_with: Callable[[Change], int]) -> Iterator[Estimate]:
    def first_within(options: dict[LargerChange, Change]) -> Iterator[Estimate]:
        """Or else the first that gets about as far as any."""
        found = [Estimate(what, peak_with(change)) for what, change in options.items()]
        lowest = min((each.peak_bytes for each in found), default=0)
        yield from [each for each in found if each.peak_bytes <= (budget if lowest <= budget else 1.1 * lowest)][:1]

    size, setup = worst.trace.position.batch_size or 1, worst.capture.setup
    accumulates = worst.trace.position.stage == TRAIN
    smaller = {
        LargerChange("smaller batch", size // parts, parts * accumulates): smaller_batch(size // parts / size)
        for parts in range(2, min(size, 4096) + 1)
        if not size % parts or parts & (parts - 1) == 0
    }
    yield from first_within(smaller)
    yield Estimate(LargerChange("bfloat16"), peak_with(lambda batch, view: scaled(view.blocks, is_float32(view), 0.5)))

    now = job.world_size if setup.fsdp_units else 1
    counts = (count for power in range(1, _MOST_SHARDS.bit_length()) if (count := now * 2**power) <= _MOST_SHARDS)
    yield from first_within({LargerChange("sharding", count): sharded(now / count) for count in counts})
    yield Estimate(LargerChange("8-bit state"), peak_with(scaling({OPTIMIZER: 0.25}, update=0)))
    yield Estimate(LargerChange("adapters"), peak_with(scaling({OPTIMIZER: 0.01, GRADIENTS: 0.01}, update=0.01)))
