"""A gap is something that a real run could not measure. `report/sentences/gaps.py` has the words for each kind."""

from dataclasses import dataclass
from enum import Enum


class Obstacle(str, Enum):
    """An obstacle is what kept a batch's allocations from being recorded. Each value is stored in captures."""

    NO_EVENTS = "no_events"  # name: the device
    OTHER_ALLOCATOR = "other_allocator"  # name: the device and its allocator
    OTHER_PROFILER = "other_profiler"  # name: the profiler
    PROFILER_IN_MID_BATCH = "profiler_in_mid_batch"
    DAEMON_THREAD = "daemon_thread"
    UNFINISHED_THREAD = "unfinished_thread"
    SEVERAL_THREADS = "several_threads"
    TOO_LONG = "too_long"  # name: the limit
    CHANGED_TORCH = "changed_torch"  # name: its version, with the error
    FAKE_TENSORS = "fake_tensors"
    EXITING = "exiting"
    CUDA_GRAPH = "cuda_graph"
    POSSIBLE_CUDA_GRAPH = "possible_cuda_graph"
    SHORT_HISTORY = "short_history"
    WRONG_SIZES = "wrong_sizes"


@dataclass(frozen=True)
class Reason:
    obstacle: Obstacle
    name: str = ""


class GapKind(str, Enum):
    """Each value is stored in captures. A comment says what the gap's other fields hold."""

    NO_PEAK = "no_peak"  # reason
    NO_PEAK_AFTER_AN_EPOCH = "no_peak_after_an_epoch"  # reason
    ONLY_COUNTERS = "only_counters"  # reason; step
    OWN_ERROR = "own_error"  # names: the error; step
    OTHER_DEVICE = "other_device"  # names: the device
    MISSED_LAYERS = "missed_layers"
    LARGE_BACKWARD = "large_backward"
    MISSED_LINES = "missed_lines"
    COMPILED_CODE = "compiled_code"  # names: the layers
    DATA_PARALLEL = "data_parallel"
    UNKNOWN_STRATEGY = "unknown_strategy"  # names: the strategy
    SLOW_SCAN = "slow_scan"
    NO_OWNER = "no_owner"
    HIDDEN_PEAK = "hidden_peak"  # names: when the most was allocated
    LARGER_BATCHES = "larger_batches"  # names: the largest of each stage
    PROFILER_TRACE = "profiler_trace"
    PROFILER_TRACE_WITHOUT_LAYERS = "profiler_trace_without_layers"
    SNAPSHOT = "snapshot"
    SNAPSHOT_WITHOUT_HISTORY = "snapshot_without_history"
    VERBATIM = "verbatim"  # names: the whole text, from a capture before version 4


@dataclass(frozen=True)
class Gap:
    """A gap is something that was not measured. Its location is that of its finding."""

    kind: GapKind
    location: str = ""
    names: tuple[str, ...] = ()
    step: int = 0
    reason: Reason | None = None
