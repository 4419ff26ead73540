"""Questions about one block table."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from lightning_memviz.model.blocks import BlockTable, Column, Ints, sums, widen
from lightning_memviz.model.labels import CATEGORIES


class Rows(NamedTuple):
    """Blocks added up by some key."""

    block: Ints  # one block of each row, from which to read its labels
    held: Ints  # at the chosen event
    most: Ints  # at any event


class TableView:
    """A block table with its columns widened for arithmetic. It is several times larger, so do not keep many."""

    def __init__(self, table: BlockTable) -> None:
        self.table = table
        self.blocks = table.blocks.map(widen)
        self.event_count = len(table.time_us)

    @cached_property
    def totals(self) -> Ints:
        """The bytes held after each event."""
        return self.blocks.totals(self.event_count)

    @cached_property
    def peak_event(self) -> int:
        return int(self.totals.argmax())

    @cached_property
    def phase_at(self) -> Ints:
        return self._by_event(self.table.phases.start, self.table.phases.phase)

    @cached_property
    def layer_at(self) -> Ints:
        return self._by_event(self.table.phases.start, self.table.phases.layer)

    @cached_property
    def reserved_at(self) -> Ints | None:
        reserved = self.table.reserved
        return self._by_event(reserved.start, reserved.size) if len(reserved.start) else None

    @cached_property
    def category_totals(self) -> Ints:
        """One row a category, and one column an event."""
        blocks, width, count = self.blocks, self.event_count + 1, len(CATEGORIES)
        offsets = blocks.category * width
        changes = np.zeros(count * width, dtype=np.int64)
        np.add.at(changes, offsets + blocks.allocated_at, blocks.size)
        np.subtract.at(changes, offsets + blocks.freed_at, blocks.size)
        return np.cumsum(changes, out=changes).reshape(count, width)[:, :-1]  # each row ends at zero

    def held_at(self, event: int) -> Ints:
        """Each block's size, or 0 if it is not held then."""
        held: Ints = self.blocks.size * self.blocks.alive(event)
        return held

    def by_category(self, event: int) -> Ints:
        return sums(self.blocks.category, self.held_at(event), len(CATEGORIES))

    def rows(self, event: int, layer: Ints | None = None, tensor: Ints | None = None) -> Rows:
        """By layer, category and tensor. Pass coarser ``layer`` or ``tensor`` columns to fold rows together."""
        blocks = self.blocks
        layer, tensor = blocks.layer if layer is None else layer, blocks.tensor if tensor is None else tensor
        keys = (layer * len(CATEGORIES) + blocks.category) * len(self.table.tensors) + tensor
        if not len(keys):
            return Rows(keys, keys, keys)
        # Sorted by row and then by time, each row's changes add up to zero. So one running sum serves all rows.
        first = keys * 2 * (self.event_count + 1)
        order = _sort_order(np.concatenate([first + 2 * blocks.freed_at, first + 2 * blocks.allocated_at + 1]))
        running = np.cumsum(np.concatenate([-blocks.size, blocks.size])[order])
        starts = np.flatnonzero(np.diff(np.tile(keys, 2)[order], prepend=-1))
        held = np.add.reduceat(np.concatenate([np.zeros_like(blocks.size), self.held_at(event)])[order], starts)
        return Rows(order[starts] - len(keys), held, np.maximum.reduceat(running, starts))

    def thinned_events(self, most: int) -> Ints:
        """About ``most`` events that keep the curve's shape: local extremes, the peak and each category's peak."""
        count = self.event_count
        if count <= most:
            return np.arange(count)
        width = -(-2 * count // most)
        windows = np.pad(self.totals, (0, -count % width), mode="edge").reshape(-1, width)
        starts = np.arange(len(windows)) * width
        turns = np.flatnonzero(np.diff(self.phase_at))[: most // 8]
        wanted = [starts + windows.argmax(1), starts + windows.argmin(1), turns, turns + 1]
        wanted += [self.category_totals.argmax(1), np.array([0, self.peak_event, count - 1])]
        if self.reserved_at is not None:
            wanted.append(np.array([self.reserved_at.argmax()]))
        return np.unique(np.minimum(np.concatenate(wanted), count - 1))

    def _by_event(self, starts: Column, values: Column) -> Ints:
        return np.repeat(widen(values), np.diff(widen(starts), append=self.event_count))


def _sort_order(keys: Ints) -> Ints:
    """As ``argsort``. Sorting the keys with their positions packed in is several times faster."""
    bits = len(keys).bit_length()
    if int(keys.max()).bit_length() + bits > 62:
        return np.argsort(keys)
    return np.sort(keys << bits | np.arange(len(keys))) & (1 << bits) - 1
