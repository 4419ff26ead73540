"""Finds what some changes would save, by replaying the block tables as they would then be."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from lightning_memviz.changes.base import Change
from lightning_memviz.model.job import Job, TracedBatch
from lightning_memviz.model.labels import GRADIENTS
from lightning_memviz.model.view import TableView

MIN_SHARE = 0.05  # of the peak, for a saving to be worth a finding


@dataclass(frozen=True)
class Saving:
    rank: int
    peak: int
    size: int


def advised_batches(job: Job) -> list[TracedBatch]:
    """Returns those of the worst rank, with the highest first."""
    if not job.steady_worst:
        return []
    return sorted(job.peers_of(job.steady_worst), key=lambda each: -each.held)


def typical_batches(job: Job) -> list[TracedBatch]:
    """Returns the highest of each kind, for a search that replays many choices."""
    by_kind: dict[object, TracedBatch] = {}
    for batch in advised_batches(job):
        position = batch.trace.position
        has_gradients, grows = batch.by_category[GRADIENTS] > 0, batch.end > batch.start
        by_kind.setdefault((position.stage, batch.peak_phase, has_gradients, position.step == 0, grows), batch)
    return list(by_kind.values())


def saving(job: Job, change: Change) -> Saving:
    """It goes over all batches of the worst rank, since the peak may just move to another moment or another batch."""
    batches = advised_batches(job)
    if not batches:
        return Saving(0, 0, 0)
    peak, after = batches[0].held, 0
    if job.worst and job.worst.trace.is_epoch_end:  # the run's peak would stay where it is
        after = peak
    for batch in batches:
        if batch.held > after:
            after = max(after, _peak_of([change], batch))
    return Saving(batches[0].rank, peak, peak - after)


def peak_with(changes: Sequence[Change], batches: Iterable[TracedBatch]) -> int:
    return max(_peak_of(changes, batch) for batch in batches)


def _peak_of(changes: Sequence[Change], batch: TracedBatch) -> int:
    blocks = TableView(batch.table).blocks
    for change in sorted(changes, key=lambda each: (each.is_estimate, each.adds_events)):
        changed = change.replay(batch, TableView(replace(batch.table, blocks=blocks)))
        if change.is_estimate:  # it keeps each block, so lifetimes between two events still hold
            changed = replace(blocks, size=changed.size)
        blocks = changed
    return blocks.lifetimes().peak() + sum(change.more_throughout(batch) for change in changes)
