"""Raw observations, which are not stored: what ``capture`` or a profiler's trace hands to ``analysis``.

All times are nanoseconds on one clock.
"""

from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple


class Kind(IntEnum):
    MODULE = 0  # a layer's forward
    WRAPPER = 1  # a parallel wrapper's forward: what it allocates itself is communication
    NODE = 2  # an autograd node running in backward
    SHARDING = 3  # FSDP gathering, reducing or freeing a unit
    COLLECTIVE = 4  # a collective operator, whose result may go on as an activation
    COMPUTE = 5  # ordinary work nested in SHARDING
    OPTIMIZER = 6  # an optimizer's step
    PHASE = 7  # an instant at which the front end names the phase


class Span(NamedTuple):
    start: int
    end: int
    kind: Kind
    layer: str | None = None
    # A module's range of autograd sequence numbers; in `first`, a node's number (or -1) or a PHASE's phase.
    first: int = -1
    last: int = -1


@dataclass
class Allocations:
    """One device's allocator events, in any order."""

    time: list[int] = field(default_factory=list)
    address: list[int] = field(default_factory=list)
    size: list[int] = field(default_factory=list)  # negative for a free
    total: list[int] = field(default_factory=list)  # the allocator's count after each; empty if it keeps none
    peak_reserved: int | None = None
    failed: int | None = None  # when an allocation last failed


# Bytes of one storage: (layer, category, tensor, size, unsharded size or 0). A plain tuple, as there are thousands.
Piece = tuple[str, int, str, int, int]

# What a census finds: the pieces of each storage, by device and address.
Storages = dict[str, dict[int, list[Piece]]]

# The category of a step's result. It says only that the block has an owner: its lifetime decides the category.
RESULT = -1


class Sighting(NamedTuple):
    """A census, and when it was taken."""

    time: int
    held: Storages


class Buckets(NamedTuple):
    """DDP's gradient buckets, which live in C++ where a census cannot see them."""

    device: str
    size: int
    may_be_rebuilt: bool


@dataclass
class Recording:
    start: int
    end: int
    layers: list[str]
    measured: set[str]  # the devices whose allocator was heard
    allocations: dict[str, Allocations] = field(default_factory=dict)
    spans: list[Span] = field(default_factory=list)
    sightings: list[Sighting] = field(default_factory=list)  # the first and last are complete
    deaths: list[tuple[int, str, int]] = field(default_factory=list)  # time, device and address of census storages
    glimpses: list[tuple[int, int]] = field(default_factory=list)  # time and address of host blocks seen still held
    start_totals: dict[str, int] = field(default_factory=dict)
    units: list[str] = field(default_factory=list)  # the layers that FSDP wraps
    buckets: Buckets | None = None


class Failure(NamedTuple):
    """An allocation that failed."""

    device: str
    requested: int | None
    phase: str
    layer: str | None
    source: str


class Clearing(IntEnum):
    """What the owner's code suggests will happen to a growing attribute."""

    NEVER = 0
    EACH_EPOCH = 1
    SOMETIMES = 2


class Holding(NamedTuple):
    size: int
    graph: int  # how much of it is kept alive by autograd graphs
    clearing: Clearing


class Holdings(NamedTuple):
    """The bytes of tensors under each attribute's path."""

    by_path: dict[str, Holding]
    host_tensor_bytes: int
    unfinished: list[str]  # paths under which the search ran out of time
