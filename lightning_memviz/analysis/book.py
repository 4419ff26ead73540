"""Questions about one ledger."""

from array import array
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lightning_memviz.records import CATEGORIES, TYPECODES, Column, Ledger

Ints = NDArray[np.int64]
Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]


def ints(values: Column) -> Ints:
    return np.asarray(values).astype(np.int64)


def column(values: Ints) -> Column:
    """In the narrowest type that holds them: rank 0 keeps every rank's columns."""
    narrow = values.astype(np.min_scalar_type(values.max(initial=0)))
    return array(TYPECODES[narrow.itemsize], narrow.tobytes())


def sums(groups: Ints, size: Ints, count: int) -> Ints:
    return np.bincount(groups, size, count).astype(np.int64)


def levels(size: Ints, born: Ints, died: Ints, moments: int) -> Ints:
    """The bytes held at each moment."""
    return np.cumsum(sums(born, size, moments + 1) - sums(died, size, moments + 1))[:moments]


def peak_of(size: Ints, born: NDArray[Any], died: NDArray[Any]) -> int:
    """The most held at once by blocks whose lifetimes may have been moved to times between moments."""
    changes = np.concatenate([-size, size])
    return int(np.cumsum(changes[np.argsort(np.concatenate([died, born]), kind="stable")]).max(initial=0))


class Rows(NamedTuple):
    """Blocks added up by some key."""

    block: Ints  # one block of each row, from which to read its labels
    held: Ints  # at the chosen moment
    most: Ints


class Book:
    """A ledger as arrays."""

    def __init__(self, ledger: Ledger) -> None:
        self.ledger = ledger
        self.moments = len(ledger.time_us)
        self.size, self.born, self.died = ints(ledger.size), ints(ledger.born), ints(ledger.died)
        self.layer, self.category, self.tensor = ints(ledger.layer), ints(ledger.category), ints(ledger.tensor)

    @cached_property
    def level(self) -> Ints:
        return levels(self.size, self.born, self.died, self.moments)

    @cached_property
    def peak_moment(self) -> int:
        return int(self.level.argmax())

    @cached_property
    def phase_at(self) -> Ints:
        return self._by_moment(self.ledger.stretch_start, self.ledger.stretch_phase)

    @cached_property
    def layer_at(self) -> Ints:
        return self._by_moment(self.ledger.stretch_start, self.ledger.stretch_layer)

    @cached_property
    def reserved_at(self) -> Ints | None:
        ledger = self.ledger
        return self._by_moment(ledger.reserved_from, ledger.reserved) if ledger.reserved else None

    @cached_property
    def requested(self) -> Ints:
        """Each block's size before the allocator rounded it."""
        return np.maximum(self.size - ints(self.ledger.rounding), 0) if self.ledger.rounding else self.size

    @cached_property
    def category_levels(self) -> Ints:
        """One row per category, one column per moment."""
        width, count = self.moments + 1, len(CATEGORIES)
        offsets = self.category * width
        changes = np.zeros(count * width, dtype=np.int64)
        np.add.at(changes, offsets + self.born, self.size)
        np.subtract.at(changes, offsets + self.died, self.size)
        return np.cumsum(changes, out=changes).reshape(count, width)[:, :-1]  # each row ends at zero

    def alive(self, moment: int) -> Mask:
        return (self.born <= moment) & (moment < self.died)

    def by_category(self, moment: int) -> Ints:
        return sums(self.category, self.size * self.alive(moment), len(CATEGORIES))

    def rows(self, moment: int, layer: Ints | None = None, tensor: Ints | None = None) -> Rows:
        """By layer, category and tensor. Pass coarser ``layer`` or ``tensor`` columns to fold rows together."""
        layer, tensor = self.layer if layer is None else layer, self.tensor if tensor is None else tensor
        keys = (layer * len(CATEGORIES) + self.category) * len(self.ledger.tensors) + tensor
        if not len(keys):
            return Rows(keys, keys, keys)
        # Sorted by row and then by time, each row's changes add up to zero, so one running sum serves all.
        span = 2 * (self.moments + 1)
        order = _sort_order(np.concatenate([keys * span + 2 * self.died, keys * span + 2 * self.born + 1]))
        running = np.cumsum(np.concatenate([-self.size, self.size])[order])
        starts = np.flatnonzero(np.diff(np.tile(keys, 2)[order], prepend=-1))
        held = np.add.reduceat(
            np.concatenate([np.zeros_like(self.size), self.size * self.alive(moment)])[order], starts
        )
        return Rows(order[starts] - len(keys), held, np.maximum.reduceat(running, starts))

    def thinned_moments(self, most: int) -> Ints:
        """About ``most`` moments that keep the shape: each stretch's extremes, the peak and each category's own."""
        if self.moments <= most:
            return np.arange(self.moments)
        width = -(-2 * self.moments // most)
        padded = np.pad(self.level, (0, -self.moments % width), mode="edge").reshape(-1, width)
        starts = np.arange(len(padded)) * width
        turns = np.flatnonzero(np.diff(self.phase_at))[: most // 8]
        wanted = [starts + padded.argmax(1), starts + padded.argmin(1), turns, turns + 1]
        wanted += [self.category_levels.argmax(1), np.array([0, self.peak_moment, self.moments - 1])]
        if self.reserved_at is not None:
            wanted.append(np.array([self.reserved_at.argmax()]))
        return np.unique(np.minimum(np.concatenate(wanted), self.moments - 1))

    def _by_moment(self, starts: Column, values: Column) -> Ints:
        return np.repeat(ints(values), np.diff(ints(starts), append=self.moments))


def _sort_order(keys: Ints) -> Ints:
    """As ``argsort``. Sorting the keys with their positions packed in is several times faster."""
    bits = len(keys).bit_length()
    if int(keys.max()).bit_length() + bits > 62:
        return np.argsort(keys)
    return np.sort(keys << bits | np.arange(len(keys))) & (1 << bits) - 1
