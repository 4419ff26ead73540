"""Questions about one ledger."""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lightning_memviz.records import CATEGORIES, Column, Ledger

Ints = NDArray[np.int64]
Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]


def ints(values: Column) -> Ints:
    return np.asarray(values).astype(np.int64)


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
        return self._by_moment(self.ledger.stretch_phase)

    @cached_property
    def layer_at(self) -> Ints:
        return self._by_moment(self.ledger.stretch_layer)

    @cached_property
    def category_levels(self) -> Ints:
        """One row per category, one column per moment."""
        width, count = self.moments + 1, len(CATEGORIES)
        offsets = self.category * width
        changes = sums(offsets + self.born, self.size, count * width)
        changes -= sums(offsets + self.died, self.size, count * width)
        return np.cumsum(changes.reshape(count, width), axis=1)[:, :-1]

    def alive(self, moment: int) -> Mask:
        return (self.born <= moment) & (moment < self.died)

    def by_category(self, moment: int) -> Ints:
        return sums(self.category, self.size * self.alive(moment), len(CATEGORIES))

    def rows(self, moment: int, layer: Ints | None = None, tensor: Ints | None = None) -> Rows:
        """By layer, category and tensor. Pass coarser ``layer`` or ``tensor`` columns to fold rows together."""
        layer, tensor = self.layer if layer is None else layer, self.tensor if tensor is None else tensor
        keys = (layer * len(CATEGORIES) + self.category) * len(self.ledger.tensors) + tensor
        _, block, row = np.unique(keys, return_index=True, return_inverse=True)
        held = sums(row, self.size * self.alive(moment), len(block))
        if not len(block):
            return Rows(block, held, held)
        # Sorted by row and then by time, each row's changes add up to zero, so one running sum serves all.
        span = 2 * (self.moments + 1)
        order = np.argsort(np.concatenate([row * span + 2 * self.died, row * span + 2 * self.born + 1]))
        running = np.cumsum(np.concatenate([-self.size, self.size])[order])
        counts = 2 * np.bincount(row)
        return Rows(block, held, np.maximum.reduceat(running, np.cumsum(counts) - counts))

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
        return np.unique(np.minimum(np.concatenate(wanted), self.moments - 1))

    def _by_moment(self, values: Column) -> Ints:
        stretch = np.searchsorted(ints(self.ledger.stretch_start), np.arange(self.moments), side="right") - 1
        return ints(values)[stretch]
