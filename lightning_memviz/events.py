"""Raw observations, which are not stored: what ``capture`` or a profiler's trace hands to ``analysis``.

All times are nanoseconds on one clock.
"""

from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

MAX_EVENTS = 1_000_000  # in one batch


class Kind(IntEnum):
    MODULE = 0  # a layer's forward
    WRAPPER = 1  # a parallel wrapper's forward: what it allocates itself is communication
    NODE = 2  # an autograd node running in backward
    SHARDING = 3  # FSDP gathering, reducing or freeing a unit
    COLLECTIVE = 4  # a collective operator, whose result may go on as an activation
    OPTIMIZER = 5  # an optimizer's step
    PHASE = 6  # an instant at which the front end names the phase


class Span(NamedTuple):
    start: int
    end: int
    kind: Kind
    layer: str | None = None
    # A module's range of autograd sequence numbers; in `first`, a node's number (or -1) or a PHASE's phase.
    first: int = -1
    last: int = -1


class LiveBlock(NamedTuple):
    size: int
    requested: int


@dataclass
class Allocations:
    """One device's allocator events, in any order."""

    time: list[int] = field(default_factory=list)
    address: list[int] = field(default_factory=list)
    size: list[int] = field(default_factory=list)  # negative for a free
    total: list[int] = field(default_factory=list)  # the allocator's count after each; empty if it keeps none
    requested: list[int] = field(default_factory=list)  # the size before the allocator rounded it; or empty
    reserved: list[int] = field(default_factory=list)  # what the allocator had reserved after each; or empty
    # Every block that was held at the start, by address. Where that is known, no event is missing either.
    initial: dict[int, LiveBlock] | None = None
    initial_reserved: int | None = None
    peak_reserved: int | None = None
    expandable: bool = False  # whether the allocator's segments are
    failed: int | None = None  # when an allocation last failed
    # The stream of each block that is held at the end and has the size of a cuBLAS workspace, by address:
    possible_workspaces: dict[int, int] = field(default_factory=dict)

    def append(self, time: int, address: int, size: int, requested: int, reserved: int) -> None:
        self.time.append(time)
        self.address.append(address)
        self.size.append(size)
        self.requested.append(requested)
        self.reserved.append(reserved)

    def reverse(self) -> None:
        for column in (self.time, self.address, self.size, self.requested, self.reserved):
            column.reverse()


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
    first_sizes: tuple[int, ...] = ()  # of each bucket in the first layout
    rebuilt_sizes: tuple[int, ...] = ()  # and in the rebuilt one, once DDP has noted them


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
    outside: dict[str, int | None] = field(default_factory=dict)  # bytes in use on a device that are not torch's
    units: list[str] = field(default_factory=list)  # the layers that FSDP wraps
    buckets: Buckets | None = None


class Request(NamedTuple):
    """An allocation that failed, as the allocator or its message tells of it."""

    device: str
    size: int | None
    free: int | None = None  # what the allocator could still have taken from the device


class Failure(NamedTuple):
    """An allocation that failed, and where in the code."""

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
