"""A table view answers questions about one block table."""

import operator
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from lightning_memviz.model.blocks import Blocks, BlockTable, Column, Ints, Lifetimes, sums, widen
from lightning_memviz.model.labels import CATEGORIES

TIME_SLICES = 500
_PACKED_BITS = 62  # two numbers that are packed into one must fit in a signed 64-bit integer


class Rows(NamedTuple):
    """Rows are blocks that are added up by some key."""

    block: Ints  # one block of each row, from which to read its labels
    held: Ints  # at the chosen event
    most: Ints  # at any event


class TableView:
    """A view widens a block table's columns for arithmetic. It is several times larger, so do not keep many."""

    def __init__(self, table: BlockTable) -> None:
        self.table = table
        self.event_count = len(table.time_us)

    @cached_property
    def blocks(self) -> Blocks:
        return self.table.blocks.map(widen)

    @cached_property
    def _lifetimes(self) -> Lifetimes:
        """Widens only the three columns that a summary of each rank's batches needs."""
        return Lifetimes(*map(widen, self.table.blocks.lifetimes()))

    @cached_property
    def totals(self) -> Ints:
        """Returns the bytes that are held after each event."""
        return self._lifetimes.totals(self.event_count)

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
        if not len(reserved.start):
            return None
        return self._by_event(reserved.start, reserved.size)

    @cached_property
    def category_totals(self) -> Ints:
        """Returns the bytes that are held, with one row a category and one column an event."""
        blocks = self.table.blocks
        width = self.event_count + 1
        count = len(CATEGORIES)
        offsets = widen(blocks.category) * width
        changes = np.zeros(count * width, dtype=np.int64)
        np.add.at(changes, offsets + widen(blocks.allocated_at), self._lifetimes.size)
        np.subtract.at(changes, offsets + widen(blocks.freed_at), self._lifetimes.size)
        return np.cumsum(changes, out=changes).reshape(count, width)[:, :-1]  # each row ends at zero

    def held_at(self, event: int) -> Ints:
        """Returns each block's size, or 0 if it is not held at that event."""
        size, allocated_at, freed_at = self._lifetimes
        held: Ints = size * ((allocated_at <= event) & (event < freed_at))
        return held

    def by_category(self, event: int) -> Ints:
        return sums(self.table.blocks.category, self.held_at(event), len(CATEGORIES))

    def rows(self, event: int, layer: Ints | None = None, tensor: Ints | None = None) -> Rows:
        """Adds up the blocks by layer, category and tensor.

        Pass coarser ``layer`` or ``tensor`` columns to fold rows together.
        """
        size = self._lifetimes.size
        if not len(size):
            return Rows(size, size, size)
        order = self._order_by_row(layer, tensor)
        running = np.cumsum(size[order.block] * order.sign)
        held = sums(order.row, self.held_at(event), len(order.starts))
        most = np.maximum.reduceat(running, order.starts)
        return Rows(order.block[order.starts], held, most)

    def _order_by_row(self, layer: Ints | None, tensor: Ints | None) -> "_RowOrder":
        if layer is None and tensor is None:
            stored = self.table.blocks
            columns = (stored.layer, stored.category, stored.tensor, stored.allocated_at, stored.freed_at)
            return _row_order_of(_Same(columns), self.event_count)
        blocks = self.blocks
        if layer is None:
            layer = blocks.layer
        if tensor is None:
            tensor = blocks.tensor
        return _row_order(layer, blocks.category, tensor, blocks.allocated_at, blocks.freed_at, self.event_count)

    def thinned_events(self, slices: int = TIME_SLICES) -> Ints:
        """Returns the events to draw. Each stands until the next, and is out of date for at most a slice of time.

        They include the extremes of each slice, the peak of each category, and both ends of each state that outlasts
        a slice. A state is what is held, or the phase and the running layer.
        """
        table = self.table
        events = np.arange(self.event_count)
        if self.event_count <= slices:
            return events
        times = widen(table.time_us)
        edges = np.linspace(times[0], times[-1], slices + 1).astype(np.int64)
        in_force = np.searchsorted(times, edges, side="right") - 1
        segments = widen(table.phases.start)
        phase_changes = np.diff(widen(table.phases.phase), prepend=-1)
        turns = segments[np.flatnonzero(phase_changes)]

        wanted: list[Ints | list[int]] = [in_force, [self.peak_event, table.failed_at or 0]]
        wanted += self._extremes(np.unique(in_force[::2]))
        wanted.append(self.category_totals.argmax(1))
        for starts in (events, segments, turns):
            wanted += _ends_of_long_states(starts, in_force, times, slices)
        wanted.append(turns[: slices // 8])
        if len(table.reserved.start):
            most_reserved = table.reserved.size.argmax()
            wanted.append([int(table.reserved.start[most_reserved])])
        return np.unique(np.concatenate(wanted))

    def _extremes(self, windows: Ints) -> tuple[Ints, Ints]:
        """Returns the events with the lowest and with the highest total, in the windows that start at these events."""
        # With the event's number packed into each total, the extreme of a window tells where it is.
        count = self.event_count
        step = int(self.totals[self.peak_event]) * count // 2**_PACKED_BITS + 1
        packed = self.totals // step * count + np.arange(count)
        lowest = np.minimum.reduceat(packed, windows) % count
        highest = np.maximum.reduceat(packed, windows) % count
        return lowest, highest

    def running_at(self, events: Ints) -> tuple[Ints, Ints]:
        """Returns the phase and the layer at each of a few events."""
        segments = self.table.phases
        at = np.searchsorted(widen(segments.start), events, side="right") - 1
        return widen(segments.phase[at]), widen(segments.layer[at])

    def _by_event(self, starts: Column, values: Column) -> Ints:
        return np.repeat(widen(values), np.diff(widen(starts), append=self.event_count))


def _ends_of_long_states(starts: Ints, in_force: Ints, times: Ints, slices: int) -> tuple[Ints, Ints]:
    """Returns the first event of each state that outlasts a slice, and the first event of the state after it.

    Such a state is in force at one of the slices' edges, so only the events ``in_force`` there are looked at.
    """
    at = np.searchsorted(starts, in_force, side="right")
    first = starts[at - 1]
    following = np.where(at < len(starts), starts[at % len(starts)], len(times) - 1)
    is_long = (times[following] - times[first]) * slices > times[-1] - times[0]
    return first[is_long], following[is_long]


class _RowOrder(NamedTuple):
    """A row order lists all allocations and frees, sorted by row and then by time.

    Each row's changes add up to zero. So one running sum serves all rows.
    """

    block: Ints
    sign: Ints
    starts: Ints  # of each row
    row: Ints  # of each block


def _row_order(layer: Ints, category: Ints, tensor: Ints, allocated_at: Ints, freed_at: Ints, events: int) -> _RowOrder:
    keys = (layer * len(CATEGORIES) + category) * (int(tensor.max()) + 1) + tensor
    first = keys * 2 * (events + 1)
    order = _sort_order(np.concatenate([first + 2 * freed_at, first + 2 * allocated_at + 1]))
    is_allocation = order >= len(keys)
    block = order - len(keys) * is_allocation
    is_first = np.diff(keys[block], prepend=-1) > 0
    row = np.empty_like(keys)
    row[block] = np.cumsum(is_first) - 1
    return _RowOrder(block, 2 * is_allocation - 1, np.flatnonzero(is_first), row)


class _Same:
    """This key compares columns by identity. The ranks of a large job mostly share theirs."""

    def __init__(self, columns: tuple[Column, ...]) -> None:
        self.columns = columns

    def __hash__(self) -> int:
        return id(self.columns[0])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and all(map(operator.is_, self.columns, other.columns))


@lru_cache(maxsize=4)
def _row_order_of(same: _Same, events: int) -> _RowOrder:
    layer, category, tensor, allocated_at, freed_at = map(widen, same.columns)
    return _row_order(layer, category, tensor, allocated_at, freed_at, events)


def _sort_order(keys: Ints) -> Ints:
    """Does what ``argsort`` does. Sorting the keys with their positions packed in is several times faster."""
    bits = len(keys).bit_length()
    if int(keys.max()).bit_length() + bits > _PACKED_BITS:
        return np.argsort(keys)
    packed = (keys << bits) | np.arange(len(keys))
    position_mask = (1 << bits) - 1
    return np.sort(packed) & position_mask
