"""This module finds the furthest moment that two runs both reached, when one of them ran out of memory."""

from dataclasses import replace
from itertools import pairwise

import numpy as np

from lightning_memviz.model.blocks import widen
from lightning_memviz.model.job import Job, TracedBatch, worst_of
from lightning_memviz.model.view import TableView

_Place = tuple[int, str]  # a phase and a layer
_Change = tuple[_Place | None, _Place | None]


def failed_batch(job: Job) -> TracedBatch | None:
    """Returns the batch that failed, at the moment of the failure. It is None if that batch was not traced."""
    failure = job.failure
    if not failure:
        return None
    on_device = [each for each in job.by_rank.get(failure.rank, ()) if each.table.device == failure.allocation.device]
    batch = worst_of(each for each in on_device if each.table.measured and not each.trace.complete)
    if not batch or batch.table.failed_at is None:
        return batch
    return _at(batch, batch.table.failed_at)


def progress(failed: TracedBatch) -> tuple[int, int, int]:
    position = failed.trace.position
    return position.step, position.batch_idx or 0, _segment(failed)


def same_moment(failed: TracedBatch, job: Job, worst: TracedBatch, names: dict[str, str]) -> TracedBatch | None:
    """Returns another run's batch, at the place where ``failed`` failed. It is None if the run has no such place.

    Args:
        worst: That run's worst batch, which tells its device.
        names: The layers of both runs in common terms.
    """
    batch = _most_alike(failed, job, worst)
    if not batch:
        return None

    # The last change of layer that both made, in the same turn. Then as many events on, but for the failure.
    ours = _changes_of_place(failed, names)
    theirs = _changes_of_place(batch, names)
    segment = _last_shared(ours[: _segment(failed) + 1], set(theirs))
    if segment is None:
        return None
    matches = [index for index, change in enumerate(theirs) if change == ours[segment]]
    turn = ours[:segment].count(ours[segment])
    index = matches[min(turn, len(matches) - 1)]
    starts = np.append(widen(batch.table.phases.start), len(batch.table.time_us))
    events_on = failed.peak_event - 1 - int(failed.table.phases.start[segment])
    event = np.clip(starts[index] + events_on, 0, starts[index + 1] - 1)
    return _at(batch, int(event))


def _most_alike(failed: TracedBatch, job: Job, worst: TracedBatch) -> TracedBatch | None:
    """Returns the job's worst batch of the same stage, and if possible of the same step and the same index."""
    at = failed.trace.position
    of_the_rank = job.by_rank.get(failed.rank, job.by_rank[worst.rank])
    kind_of_device = worst.table.device[:3]
    measured = [each for each in of_the_rank if each.table.measured and each.table.device[:3] == kind_of_device]
    same_stage = [each for each in measured if each.trace.position.stage == at.stage]
    same_step = [each for each in same_stage if each.trace.position.step == at.step]
    same_batch = [each for each in same_step if each.trace.position.batch_idx == at.batch_idx]
    return worst_of(same_batch or same_step or same_stage)


def _last_shared(ours: list[_Change], theirs: set[_Change]) -> int | None:
    for index in reversed(range(len(ours))):
        if ours[index] in theirs:
            return index
    return None


def _changes_of_place(batch: TracedBatch, names: dict[str, str]) -> list[_Change]:
    """Returns, for each segment, the place before it and its own place."""
    segments = batch.table.phases
    layers = [names.get(name, name) for name in batch.table.layers]
    running = [layers[layer] for layer in segments.layer.tolist()]
    places = zip(segments.phase.tolist(), running, strict=True)
    return list(pairwise([None, *places]))


def _segment(batch: TracedBatch) -> int:
    return int(np.searchsorted(batch.table.phases.start, batch.peak_event, side="right")) - 1


def _at(batch: TracedBatch, event: int) -> TracedBatch:
    sizes = TableView(batch.table).by_category(event).tolist()
    return replace(batch, peak_event=event, held=sum(sizes), by_category=tuple(sizes))
