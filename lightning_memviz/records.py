"""What a capture is. docs/capture-format.md describes the same records as JSON."""

from array import array
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    Column = array[int]
else:
    Column = array

# Captures store positions in these two tuples: only ever append to them.
CATEGORIES = (
    "parameters",
    "buffers",
    "gradients",
    "optimizer",
    "inputs",
    "activations",
    "temporaries",
    "communication",
    "retained",
    "other",
)
PHASES = ("forward", "backward", "optimizer", "other")

PARAMETERS, BUFFERS, GRADIENTS, OPTIMIZER, INPUTS, ACTIVATIONS, TEMPORARIES, COMMUNICATION, RETAINED, OTHER = range(10)
IN_FORWARD, IN_BACKWARD, IN_OPTIMIZER, IN_OTHER = range(4)

TYPECODES = {1: "B", 2: "H", 4: "I", 8: "Q"}  # of a column, by the width of its entries
MAX_NUMBER = 2**53  # sums are made in doubles, in NumPy and in the page

HOST = "cpu"
TRAIN = "train"
NOT_MEASURED = "not_measured"
BUCKETS = "buckets"  # the tensor name of DDP's gradient buckets
WORKSPACE = "cuBLAS workspace"


def _empty() -> Column:
    return array("B")


@dataclass
class Ledger:
    """Every block of memory that one device held during one batch.

    Moment 0 is the start of the batch, and each allocation or free begins a new moment. A block is held at the
    moments ``born <= m < died``, so ``died == len(time_us)`` says that it outlived the batch.
    """

    device: str
    measured: bool  # False when only the census was taken, so that the peak is unknown
    layers: list[str]  # in the model's order; the first is ""
    tensors: list[str]  # the first is ""
    # One entry per block:
    size: Column
    born: Column
    died: Column
    layer: Column
    category: Column
    tensor: Column
    unsharded: Column  # the size before sharding, or 0
    # One entry per moment, strictly rising:
    time_us: Column
    # One entry per stretch of moments with the same phase and running layer:
    stretch_start: Column
    stretch_phase: Column
    stretch_layer: Column
    # Per block, the part of its size that the allocator added to the request. Empty where that is not known.
    rounding: Column = field(default_factory=_empty)
    # One entry each time that the allocator's reserved total changes. Empty where it has none.
    reserved_from: Column = field(default_factory=_empty)
    reserved: Column = field(default_factory=_empty)
    peak_reserved: int | None = None
    outside: int | None = None  # in use on the device at the end, and not torch's: the context, other processes
    failed_at: int | None = None  # the moment at which an allocation failed

    def __setstate__(self, state: dict[str, object]) -> None:
        """A pickle of release 0.1.0 lacks the newer columns."""
        vars(self).update({"rounding": _empty(), "reserved_from": _empty(), "reserved": _empty()}, **state)


@dataclass
class Position:
    """Which batch of the run."""

    stage: str
    step: int
    epoch: int | None = None
    global_step: int | None = None
    batch_idx: int | None = None
    batch_size: int | None = None


@dataclass
class Trace:
    """One traced batch."""

    index: int
    position: Position
    ledgers: list[Ledger]
    compiled: list[str] = field(default_factory=list)  # layers that stand for a whole compiled region
    complete: bool = True  # False when an exception ended the batch
    warmup: bool = False  # cuDNN may have been trying out algorithms, with workspaces that later batches do not need


class Reading(NamedTuple):
    """The counters at one moment of the run."""

    stage: str
    step: int
    batch: int  # batches of any stage finished so far
    seconds: float
    allocated_bytes: int | None
    reserved_bytes: int | None
    max_allocated_bytes: int | None
    device_used_bytes: int | None
    host_rss_bytes: int
    worker_bytes: int


class Finding(NamedTuple):
    code: str
    rank: int | None
    location: str
    bytes: int | None
    message: str


class Point(NamedTuple):
    """What was held when the user asked."""

    label: str
    step: int
    lines: list[str]


@dataclass
class Setup:
    """What the findings and the report need to know of the job."""

    model: str = ""
    strategy: str = ""
    torch_version: str = ""
    device: str = HOST
    capacity_bytes: int | None = None
    optimizers: list[str] = field(default_factory=list)
    unfused_optimizers: list[str] = field(default_factory=list)  # those that offer fused=True and run without it
    ddp_copies_gradients: bool = False
    fsdp_units: list[str] = field(default_factory=list)
    expandable_segments: bool = False


@dataclass
class Capture:
    """All that one rank recorded."""

    run_id: str
    started: float
    rank: int = 0
    world_size: int = 1
    revision: int = 0  # rises with each save, to tell which of a rank's files is the newest
    finished: bool = False
    setup: Setup = field(default_factory=Setup)
    traces: list[Trace] = field(default_factory=list)
    history: list[Reading] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)  # those that only the live run could make
    points: list[Point] = field(default_factory=list)
