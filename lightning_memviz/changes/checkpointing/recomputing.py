"""Replays a batch with checkpoints. A segment's activations go when its forward ends, which runs again in backward."""

from dataclasses import replace

import numpy as np

from lightning_memviz.model.blocks import Blocks, Floats, Ints, Mask
from lightning_memviz.model.job import TracedBatch
from lightning_memviz.model.labels import ACTIVATIONS, IN_BACKWARD, IN_FORWARD, TEMPORARIES
from lightning_memviz.model.names import parent_of
from lightning_memviz.model.view import TableView

Extent = tuple[int, int]  # the first event and the last


def checkpointed(segments: list[list[str]], batch: TracedBatch, view: TableView) -> Blocks:
    segment_at = _segments_of_layers(segments, batch.table.layers)[view.layer_at]
    forward = _extents(segment_at, view.phase_at == IN_FORWARD)
    backward = _extents(segment_at, view.phase_at == IN_BACKWARD)
    if batch.table.failed_at is not None:  # their backward never came
        backward = dict.fromkeys(forward, (view.event_count, view.event_count)) | backward

    replay, previous_end = _Replay(view), -1
    for segment in sorted(forward.keys() & backward.keys(), key=lambda each: forward[each]):
        first, last = forward[segment]
        if first <= previous_end or backward[segment][0] < last:
            return view.blocks  # it is called more than once a batch, which is too tangled to predict
        replay.checkpoint(forward[segment], backward[segment])
        previous_end = last
    return replay.blocks()


class _Replay:
    def __init__(self, view: TableView) -> None:
        self._view, blocks = view, view.blocks
        self._freed_at = blocks.freed_at.astype(float)
        # Each has the present blocks first, and then those that each segment makes again.
        self._rows = [np.arange(len(blocks.size))]
        self._allocations = [blocks.allocated_at.astype(float)]
        self._frees = [self._freed_at]
        computed = np.flatnonzero((blocks.category == ACTIVATIONS) | (blocks.category == TEMPORARIES))
        self._computed = computed[np.argsort(blocks.allocated_at[computed], kind="stable")]
        self._computed_at = blocks.allocated_at[self._computed]
        self._output: int | None = None  # of the latest segment

    def checkpoint(self, forward: Extent, backward: Extent) -> None:
        blocks = self._view.blocks
        (first, last), (back_first, back_last) = forward, backward
        if self._output is not None:  # a checkpoint keeps its input
            self._freed_at[self._output] = max(self._freed_at[self._output], back_last)
        start, end = np.searchsorted(self._computed_at, [first, last + 1])
        made = self._computed[start:end]
        is_saved, outlives_forward = blocks.freed_at[made] >= back_first, blocks.freed_at[made] > last
        self._output = _result(blocks, made[outlives_forward], made[outlives_forward & ~is_saved])

        if back_first < self._view.event_count:
            is_redone = (made != self._output) | is_saved
            frees = np.where(is_saved, blocks.freed_at[made], _squeezed(blocks.freed_at[made], forward, back_first))
            self._rows.append(made[is_redone])
            self._allocations.append(_squeezed(blocks.allocated_at[made[is_redone]], forward, back_first))
            self._frees.append(frees[is_redone])
        saved, after_forward = made[is_saved], last + 0.5
        self._freed_at[saved] = np.where(saved == self._output, max(back_first - 1, after_forward), after_forward)

    def blocks(self) -> Blocks:
        blocks = self._view.blocks.select(np.concatenate(self._rows))
        return replace(blocks, allocated_at=np.concatenate(self._allocations), freed_at=np.concatenate(self._frees))


def _result(blocks: Blocks, left: Ints, not_saved: Ints) -> int | None:
    """Returns which of the blocks that outlive a segment's forward is its result.

    That is the last one, unless it holds a final norm's statistics. Those are saved, and smaller than what went before.
    """
    if not len(left):
        return None
    if len(not_saved) and blocks.size[not_saved[-1]] > blocks.size[left[-1]]:
        return int(not_saved[-1])
    return int(left[-1])


def _squeezed(events: Ints, extent: Extent, before: int) -> Floats:
    """Moves the events of that extent, in their order, into the instant before another."""
    first, last = extent
    return np.interp(events, [first - 1, last + 1], [before - 1, before - 0.01])


def _segments_of_layers(segments: list[list[str]], layers: list[str]) -> Ints:
    segment_of = {name: index for index, names in enumerate(segments) for name in names}
    for name in layers:  # parents come first
        if name and name not in segment_of and parent_of(name) in segment_of:
            segment_of[name] = segment_of[parent_of(name)]
    return np.array([segment_of.get(name, -1) for name in layers])


def _extents(segment_at: Ints, chosen: Mask) -> dict[int, Extent]:
    events = np.flatnonzero(chosen & (segment_at >= 0))
    segments, first = np.unique(segment_at[events], return_index=True)
    _, from_the_end = np.unique(segment_at[events][::-1], return_index=True)
    extents = zip(events[first].tolist(), events[::-1][from_the_end].tolist(), strict=True)
    return dict(zip(segments.tolist(), extents, strict=True))
