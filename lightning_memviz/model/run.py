"""What one rank records of a run. ``store.schema`` says how it is written to a file."""

import time
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from lightning_memviz.model.blocks import BlockTable
from lightning_memviz.model.labels import HOST, NOT_MEASURED

_MAX_FINDINGS = 32


@dataclass
class Position:
    """Which batch of the run."""

    stage: str
    step: int
    epoch: int | None = None
    global_step: int | None = None
    batch_idx: int | None = None
    batch_size: int | None = None
    shapes: str | None = None


@dataclass
class Trace:
    """One traced batch."""

    index: int
    position: Position
    tables: list[BlockTable]
    compiled: list[str] = field(default_factory=list)  # layers that stand for a whole compiled region
    complete: bool = True  # False when an exception ended the batch
    warmup: bool = False  # cuDNN may have been trying out algorithms, with workspaces that later batches do not need


class Sample(NamedTuple):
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
    worker_bytes: int | None  # None if they were not read at this sample


class CounterPeak(NamedTuple):
    """The run's peak on its device, as the allocator's counter gave it."""

    size: int
    when: str  # such as "before the first batch"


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


class KeptView(NamedTuple):
    """An attribute whose tensors view only a small part of their storages."""

    layer: str
    tensor: str
    viewed_bytes: int
    storage_bytes: int


class Growth(NamedTuple):
    """The bytes of a holder that a finding names, at each scan."""

    location: str
    scans: Sequence["ScannedSize"]


class ScannedSize(NamedTuple):
    batch: int  # batches of any stage finished so far
    bytes: int


class Plan(NamedTuple):
    """The verdict on a run that was emulated."""

    gpu: str
    fits: bool
    reserved_bytes: int  # the most that torch reserved; beyond the capacity if the job does not fit
    allowance_bytes: int  # for the CUDA context and NCCL


@dataclass
class Setup:
    """What the findings and the report need to know of the job."""

    model: str = ""
    strategy: str = ""
    torch_version: str = ""
    device: str = HOST
    capacity_bytes: int | None = None
    optimizers: list[str] = field(default_factory=list)
    unfused_optimizers: list[str] = field(default_factory=list)  # those that run without fused=True, and could take it
    ddp_copies_gradients: bool = False
    fsdp_units: list[str] = field(default_factory=list)
    expandable_segments: bool = False
    private_pool_bytes: int = 0  # reserved for CUDA graphs or a MemPool, and of no use to other tensors
    # Under DeepSpeed:
    bucket_elements: int = 0
    trained_elements: int = 0
    plan: Plan | None = None
    name: str = ""  # of the run: the last parts of its folder
    precision: str = ""
    untrained_layers: Sequence[str] = ()  # they compute gradients, and no optimizer has their weights
    layers_off_the_gradients_path: Sequence[str] = ()  # those within them that no trained weight's gradient passes
    idle_checkpointing: Sequence[str] = ()  # layers that have it switched on, and were in eval mode during training
    kept_views: Sequence[KeptView] = ()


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
    history: list[Sample] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)  # those that only the live run could make
    points: list[Point] = field(default_factory=list)
    counter_peak: CounterPeak | None = None
    growth: Sequence[Growth] = ()

    @classmethod
    def new(cls, rank: int, world_size: int) -> "Capture":
        now = time.time()
        started = f"{time.strftime('%Y%m%dT%H%M%S', time.gmtime(now))}.{int(now % 1 * 1e6):06d}"
        return cls(f"{started}-{uuid.uuid4().hex[:8]}", now, rank, world_size)

    def copy(self) -> "Capture":
        """One that stays as it is while the run goes on."""
        return replace(
            self,
            setup=replace(self.setup),
            traces=[*self.traces],
            history=[*self.history],
            findings=[*self.findings],
            points=[*self.points],
        )

    def note_gap(self, location: str, message: str) -> None:
        """Say once that something was not measured."""
        finding = Finding(NOT_MEASURED, self.rank, location, None, message)
        if finding not in self.findings and len(self.findings) < _MAX_FINDINGS:
            self.findings.append(finding)
