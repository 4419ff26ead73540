"""These classes hold what is recorded of one batch, and is then replayed. None of it is stored.

All times are nanoseconds on one clock.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

from lightning_memviz.model.failure import FailedAllocation
from lightning_memviz.model.origins import Layout, Origins

MAX_EVENTS = 150_000  # in one batch. With their spans, reading and replaying them takes about 200 MiB.

# ---- What the allocator did


class Event(NamedTuple):
    """An event is an allocation or a free."""

    time: int
    address: int
    size: int  # negative for a free
    rounding: int = 0  # the part of the size that the allocator added to the request
    reserved: int | None = None  # the allocator's reserved total afterwards, if it has one
    total: int | None = None  # its allocated total afterwards, where other events may be missing


# A live source makes plain tuples with the same fields, since a batch has tens of thousands.
EventFields = tuple[int, int, int, int, int | None, int | None]


class LiveBlock(NamedTuple):
    size: int
    rounding: int


@dataclass
class DeviceEvents:
    events: list[EventFields] = field(default_factory=list)  # in any order
    # Every block that was held at the start, by address. A source that knows this misses no event either.
    initial: dict[int, LiveBlock] | None = None
    initial_reserved: int | None = None
    peak_reserved: int | None = None
    expandable_segments: bool = False
    private_pool_bytes: int = 0
    failure_time: int | None = None  # when an allocation last failed
    # The stream of each block that is held at the end and has the size of a cuBLAS workspace, by address:
    possible_workspaces: dict[int, int] = field(default_factory=dict)

    def sizes(self) -> list[int]:
        return [size for _, _, size, _, _, _ in self.events]


# ---- What was running


@dataclass(slots=True)
class Span:
    start: int
    end: int


@dataclass(slots=True)
class LayerCall(Span):
    """A layer call is a module's forward.

    It made the autograd nodes from ``first_node`` up to, but not including, ``next_node``.
    """

    layer: str
    first_node: int
    next_node: int
    is_wrapper: bool = False  # DDP or FSDP, whose own allocations are communication
    has_gradients_off: bool = False


@dataclass(slots=True)
class BackwardNode(Span):
    """An autograd node runs in backward. One that only accumulates a gradient has no sequence number."""

    number: int | None


@dataclass(slots=True)
class Sharding(Span):
    """FSDP gathers, reduces or frees the parameters of a unit."""

    unit: str | None


@dataclass(slots=True)
class Collective(Span):
    """A collective operator runs. Its result may live on as an activation."""


@dataclass(slots=True)
class OptimizerStep(Span):
    pass


@dataclass(slots=True)
class PhaseChange(Span):
    """A phase change is an instant at which the front end says which phase begins."""

    phase: int


# ---- What the tensor scans found

# The category of a step's result. It says only that the block has an owner. Its lifetime decides the category.
RESULT = -1


@dataclass(slots=True)
class StorageSlice:
    """A storage slice is the bytes of one storage that have one name. Most storages are one slice."""

    layer: str
    category: int
    tensor: str
    size: int
    unsharded_size: int = 0
    layout: Layout | None = None


Storages = dict[str, dict[int, list[StorageSlice]]]  # by device and address


@dataclass(slots=True)
class TensorScan:
    time: int
    storages: Storages


@dataclass(slots=True)
class StorageFreed:
    """A weak reference to a scanned storage has died. The CPU's allocator reports no free of a block that old."""

    time: int
    device: str
    address: int


# ---- All of it


@dataclass
class Recording:
    start: int
    layers: list[str] = field(default_factory=list)  # in the model's order
    devices: dict[str, DeviceEvents] = field(default_factory=dict)  # those whose events were recorded
    spans: list[Span] = field(default_factory=list)
    scans: list[TensorScan] = field(default_factory=list)  # the first and the last are complete, and the others partial
    freed_storages: list[StorageFreed] = field(default_factory=list)
    origins: Origins = field(default_factory=Origins)
    start_totals: dict[str, int] = field(default_factory=dict)  # from the counters, by device
    outside: dict[str, int | None] = field(default_factory=dict)  # bytes in use on a device that are not torch's
    complete: bool = True  # False where an exception ended the batch


class ScannedMemory(NamedTuple):
    """This is what a scan found on one device, at one instant."""

    storages: list[list[StorageSlice]]
    allocated: int | None  # the allocator's own count, where it keeps one


class FailureState(NamedTuple):
    """The failure state is what is recorded when an allocation fails."""

    allocation: FailedAllocation
    scanned: ScannedMemory
    unused: int | None  # reserved by a caching allocator, and in use by no tensor
    expandable_segments: bool = False
    is_in_trace: bool = True  # False if the allocator did not fail, so that a failure in the trace is an earlier one
