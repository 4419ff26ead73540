"""The verdict on a run that was emulated. The attributes' names are keys of the capture format."""

from dataclasses import dataclass, field
from typing import Literal

from lightning_memviz.model.failure import FailedAllocation


@dataclass(frozen=True)
class ValueRead:
    """A line that read a value back from the device, and what it got."""

    line: str
    got: Literal["guess", "largest size", "uneven choice", "true value"]


@dataclass(frozen=True)
class Allowance:
    """What the process holds on the device outside torch's allocator, at the least and at the most."""

    low: int
    high: int
    # "shared GPU" is a real run that could not tell whether other processes held a part of its figure.
    source: Literal["estimate", "option", "real run", "shared GPU"]


@dataclass(frozen=True)
class DataScan:
    """How much of one DataLoader was read ahead."""

    stage: str
    batches: int
    total: int | None  # of all ranks; None if it is not known
    shapes_vary: bool
    has_failed: bool = False

    @property
    def is_whole(self) -> bool:
        return self.total is not None and self.batches >= self.total


@dataclass(frozen=True)
class Blocked:
    """Something that the script tried to do outside this machine's files, and that the plan kept from happening."""

    # A program that gets around the plan's view is "confined" by the kernel, or else "not started".
    kind: Literal["connection", "upload", "confined", "not started"]
    name: str  # the host, or the program's path
    port: int = 0
    line: str = ""  # of the script, if it is known


@dataclass
class PlanNotes:
    """What qualifies the verdict."""

    allowance: Allowance | None = None
    communicators: int = 0  # of NCCL
    uses_all_to_all: bool = False
    lacks_kernels: bool = False  # the installed torch, for this card
    # At the real capacity:
    failed_allocation: FailedAllocation | None = None
    catches_the_failure: bool = False
    retries: int = 0  # how often the allocator emptied its cache to make room
    smaller_workspaces: bool = False  # cuDNN's first choice did not fit
    is_cut_short: bool = False  # memory ran out even though the capacity was stretched
    # What was planned, and what was not:
    stage: str = "fit"  # the Trainer's method that was
    has_no_trainer: bool = False
    scans: list[DataScan] = field(default_factory=list)
    last_epoch: int = 0  # whose start was planned
    skipped_epochs: str = ""  # why no later one was, though the run has more
    failed_hooks: list[str] = field(default_factory=list)  # at the end of an epoch that had no batches
    reloads_data: bool = False
    cut_evaluation: bool = False  # while it was gathering results
    skipped_evaluation: bool = False
    skipped_checkpoint: bool = False
    skipped_batch_size_search: bool = False
    fits_again: bool = False
    steps_awaited: int = 0  # in vain, for the second update of an optimizer
    lacks_cudnn: bool = False
    cudnn_gaps: list[Literal["benchmark", "recurrent", "batch norm"]] = field(default_factory=list)
    reads: list[ValueRead] = field(default_factory=list)
    # What the script saved or sent, and the plan discarded:
    files: list[str] = field(default_factory=list)
    blocked: list[Blocked] = field(default_factory=list)
    refused: list[str] = field(default_factory=list)  # each write as its path, or as the error in quotes
    verbatim: list[str] = field(default_factory=list)  # all notes of a capture of version 2, which lacks the figures


@dataclass(frozen=True)
class Edit:
    """One change to a script."""

    name: str
    code: str  # to paste
    number: int = 0  # of blocks, GPUs or samples in a batch
    changes_results: bool = False
    failure: str = ""  # what ended the plan that tried it


@dataclass
class Fix:
    """What `plan --fix` found, and the plan of the job with those changes."""

    changes: list[Edit]  # none if nothing helps
    unplanned: list[Edit]  # they cannot be applied from outside this script
    plans: int
    fits: bool = False
    spare_bytes: int = 0  # negative if it is still short
    peak_bytes: int = 0
    reserved_bytes: int = 0
    by_category: list[int] = field(default_factory=list)
    world_size: int = 1
    dirpath: str = ""


@dataclass(frozen=True)
class ValueSearch:
    """What `plan --largest` tried. The plan is that of the largest value, or of the lowest if none fits."""

    low: int
    high: int
    largest: int | None
    plans: int


@dataclass(frozen=True)
class Plan:
    gpu: str
    fits: bool
    reserved_bytes: int  # the most that torch reserved; beyond the capacity if the job does not fit
    allowance_bytes: int  # the high figure if the job fits with that, and else the low one
    notes: PlanNotes
    fix: Fix | None = None
    search: ValueSearch | None = None

    @property
    def verdict(self) -> Literal["fits", "tight", "does_not_fit"]:
        if not self.fits:
            return "does_not_fit"
        return "tight" if self.allowance_bytes < self.safe_allowance_bytes else "fits"

    @property
    def safe_allowance_bytes(self) -> int:
        return self.notes.allowance.high if self.notes.allowance else self.allowance_bytes
