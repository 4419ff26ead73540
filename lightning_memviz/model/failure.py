"""A failure describes a run that ran out of memory. The attributes' names are keys of the capture format."""

from dataclasses import dataclass
from typing import NamedTuple

from lightning_memviz.model.position import Position


@dataclass(frozen=True)
class FailedAllocation:
    """This is the request that the allocator could not serve. What is not known is None or empty."""

    device: str
    size: int | None
    free: int | None = None  # what the allocator could still have taken from the device
    phase: str = "other"
    layer: str | None = None
    source: str = ""  # the file, the line's number and its text
    hook: str = ""  # of Lightning's, with its class
    is_a_retry: bool = False  # it came while an earlier out-of-memory error was being handled
    is_limited: bool = False  # by `set_per_process_memory_fraction`, and not by the device
    neighbour_bytes: int | None = None  # that other processes held on the device
    hides_neighbours: bool = False  # the driver was asked for that, and could not tell


class LikeTensors(NamedTuple):
    number: int
    dtype: str
    shape: str
    bytes: int
    what: str  # the operator or the retaining attribute, or else the categories
    source: str


@dataclass(frozen=True)
class HeldSummary:
    """This summary says what was held at one instant.

    Each list has the largest first. Only the list of the categories is whole.
    """

    traced: bool  # False if it is from a tensor scan
    categories: list[tuple[str, int]]
    layers: list[tuple[str, int]]
    attributes: list[tuple[str, int]]
    tensors: list[LikeTensors]


@dataclass(frozen=True)
class TracedPeak:
    position: Position
    size: int


@dataclass(frozen=True)
class IdleMemory:
    """Idle memory is what no tensor was using when the allocation failed."""

    unused: int  # reserved by torch
    free: int  # on the device
    is_to_blame: bool  # whether that would have been enough, in one piece
    expandable_segments: bool


@dataclass(frozen=True)
class Failure:
    rank: int
    allocation: FailedAllocation
    position: Position | None = None  # None outside a batch
    held: HeldSummary | None = None
    last_trace: TracedPeak | None = None
    idle: IdleMemory | None = None  # only a caching allocator has any
    verbatim: str = ""  # the post-mortem in a capture of version 1 or 2, which lacks the figures
