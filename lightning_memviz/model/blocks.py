"""The block table lists every block of memory that one device held during one batch.

Time is counted in events. Event 0 is the start of the batch, and each allocation, free or tensor scan is one more.
A block is held after each event ``e`` with ``allocated_at <= e < freed_at``.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from typing_extensions import Self

Ints = NDArray[np.int64]
Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]
Column = NDArray[Any]  # of integers. In a stored table it has the narrowest type, so widen it before any arithmetic.

MAX_NUMBER = 2**53  # sums are made in doubles, in NumPy and in the page


def narrow(values: Column) -> Column:
    """Returns the values in their narrowest type. Rank 0 keeps every rank's tables, so they must be small."""
    return values.astype(np.min_scalar_type(values.max(initial=0)))


def widen(values: Column) -> Ints:
    return values.astype(np.int64)


def as_ints(values: list[int]) -> Ints:
    """Makes an array of a list, faster than ``np.array`` does."""
    return np.fromiter(values, np.int64, len(values))


def sums(groups: Column, size: Ints, count: int) -> Ints:
    """Returns the total size in each of ``count`` groups."""
    return np.bincount(groups, size, count).astype(np.int64)


class _ComparedByValue:
    def __eq__(self, other: object) -> bool:
        if type(other) is not type(self):
            return False
        return all(_are_equal(value, vars(other)[name]) for name, value in vars(self).items())


def _are_equal(value: Any, other: Any) -> bool:
    if isinstance(value, np.ndarray):
        return np.array_equal(value, other)
    return bool(value == other)


class Columns(_ComparedByValue):
    """This is the base of a dataclass whose fields are arrays of one length."""

    def map(self, function: Callable[[Column], Column]) -> Self:
        return type(self)(**{name: function(column) for name, column in vars(self).items()})

    def select(self, rows: Ints | Mask) -> Self:
        return self.map(lambda column: column[rows])

    def followed_by(self, other: Self) -> Self:
        return type(self)(**{name: np.append(column, vars(other)[name]) for name, column in vars(self).items()})


@dataclass(eq=False)
class Blocks(Columns):
    """These columns have one entry for each block."""

    size: Column
    allocated_at: Column
    freed_at: Column  # the count of events, for a block that outlives the batch
    layer: Column  # a position in the table's `layers`
    category: Column  # a position in CATEGORIES
    tensor: Column  # a position in the table's `tensors`
    unsharded_size: Column  # or 0
    rounding: Column  # the part of the size that the allocator added to the request
    description: Column  # a position in the table's `descriptions`

    @property
    def requested(self) -> Ints:
        requested: Ints = np.maximum(self.size - self.rounding, 0)
        return requested

    def alive(self, event: int) -> Mask:
        return (self.allocated_at <= event) & (event < self.freed_at)

    def totals(self, event_count: int) -> Ints:
        return self.lifetimes().totals(event_count)

    def lifetimes(self, rows: Ints | Mask | slice = slice(None)) -> "Lifetimes":
        return Lifetimes(self.size[rows], self.allocated_at[rows], self.freed_at[rows])


class Lifetimes(NamedTuple):
    """Lifetimes are blocks as they would be after some change. They may begin and end between two events."""

    size: Ints
    allocated_at: Ints | Floats
    freed_at: Ints | Floats

    def totals(self, event_count: int) -> Ints:
        """Returns the bytes that are held after each event. The lifetimes must begin and end at events."""
        allocated = sums(self.allocated_at, self.size, event_count + 1)
        freed = sums(self.freed_at, self.size, event_count + 1)
        return np.cumsum(allocated - freed)[:event_count]

    def peak(self) -> int:
        order = np.argsort(np.concatenate([self.freed_at, self.allocated_at]), kind="stable")
        changes = np.concatenate([-self.size, self.size])[order]
        return int(np.cumsum(changes).max(initial=0))


@dataclass(eq=False)
class PhaseSegments(Columns):
    """These columns have one entry for each run of events with the same phase and the same running layer."""

    start: Column
    phase: Column  # a position in PHASES
    layer: Column


def _empty() -> Column:
    return np.zeros(0, dtype=np.uint8)


@dataclass(eq=False)
class ReservedSteps(Columns):
    """These columns have one entry for each change of the allocator's reserved total, if it has such a total."""

    start: Column = field(default_factory=_empty)
    size: Column = field(default_factory=_empty)


def _one_zero() -> Column:
    return np.zeros(1, dtype=np.uint8)


class Description(NamedTuple):
    """A description says what a block is, and where it was made. What is not known is empty."""

    op: str = ""
    shape: str = ""
    dtype: str = ""
    source: str = ""  # path:line
    code: str = ""  # the text of that line
    needed: str = ""  # whether backward reads it on the way to a weight that is trained
    holder: str = ""

    @property
    def sizes(self) -> tuple[int, ...]:
        return tuple(map(int, re.findall(r"\d{1,18}", self.shape)))


@dataclass(eq=False)
class Descriptions(Columns):
    """These columns have one entry for each different ``Description``.

    The values are positions in the table's `texts`. The first entry is all empty.
    """

    op: Column = field(default_factory=_one_zero)
    shape: Column = field(default_factory=_one_zero)
    dtype: Column = field(default_factory=_one_zero)
    source: Column = field(default_factory=_one_zero)
    code: Column = field(default_factory=_one_zero)
    needed: Column = field(default_factory=_one_zero)
    holder: Column = field(default_factory=_one_zero)


@dataclass(eq=False)
class BlockTable(_ComparedByValue):
    device: str
    measured: bool  # False when there were only tensor scans, so that the peak is unknown
    layers: list[str]  # in the model's order; the first is ""
    tensors: list[str]  # the first is ""
    blocks: Blocks
    time_us: Column  # of each event, strictly rising
    phases: PhaseSegments
    reserved: ReservedSteps = field(default_factory=ReservedSteps)
    peak_reserved: int | None = None
    outside: int | None = None  # in use on the device at the end, and not torch's: the context, other processes
    failed_at: int | None = None  # the event at which an allocation last failed
    descriptions: Descriptions = field(default_factory=Descriptions)
    texts: list[str] = field(default_factory=lambda: [""])  # the first is ""

    def described(self) -> list[Description]:
        """Returns the descriptions with their texts."""
        columns = [getattr(self.descriptions, name).tolist() for name in Description._fields]
        described = []
        for row in zip(*columns, strict=True):
            texts = [self.texts[position] for position in row]
            described.append(Description(*texts))
        return described
