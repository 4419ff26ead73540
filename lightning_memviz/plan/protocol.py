"""What the command and its worker process tell each other, through files in a scratch folder."""

import dataclasses
import json
import signal
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import msgspec

from lightning_memviz.model.failure import FailedAllocation
from lightning_memviz.model.notes import Note
from lightning_memviz.model.plan import Allowance, DataScan
from lightning_memviz.plan.machine import Machine

CAPTURE_FILE, OUTPUT_FILE, STACK_FILE, HEARTBEAT_FILE = "capture.json.gz", "output", "stack", "heartbeat"
_REQUEST_FILE, _RESULT_FILE = "request.json", "result.json"
GPUS_A_NODE = 8  # where `--fix` adds GPUs
PROGRESS_FILE = "progress"  # each line is shown to the user
Ending = Literal["planned", "out of memory", "script failed", "later epoch failed", "refused"]


def stack_signal() -> int:
    """It has the worker write its stack. Scripts have their own uses for SIGUSR1 and SIGUSR2."""
    return signal.SIGRTMAX - 2


@dataclass
class Script:
    """What `--fix` needs to know of it."""

    loop: str = "torch"  # the name of its framework
    package: str = ""  # of the Trainer's or Fabric's strategies
    variable: str = "model"  # that holds the model; empty if each layer's name begins with its own
    batch_sizes: dict[str, int] = field(default_factory=dict)  # by stage; 0 if it cannot be changed from outside
    accumulation: int = 1
    steps_itself: bool = False  # under Lightning's manual optimization
    clips_by_norm: bool = False
    is_mixed: bool = False  # in precision
    has_batch_norm: bool = False
    language_model: str | None = None  # the layer that is a causal one of transformers'
    blocks: dict[str, str] = field(default_factory=dict)  # the layers that are repeated, with their classes' full names


@dataclass
class Changes:
    """What the worker applies to the script."""

    names: list[str] = field(default_factory=list)
    batch_sizes: dict[str, int] = field(default_factory=dict)
    accumulation: int = 0
    checkpointed: list[str] = field(default_factory=list)
    sequence: tuple[str, int] | None = None  # a layer for `checkpoint_sequential`, and its segments
    language_model: str | None = None
    units: list[str] = field(default_factory=list)  # the classes that FSDP wraps
    precision: str = ""
    gpus: int = 0


@dataclass
class Request:
    target: str
    is_module: bool
    arguments: list[str]
    gpus: int
    machine: Machine
    scan_seconds: float
    changes: Changes = field(default_factory=Changes)
    has_high_allowance: bool = False
    stretches: bool = False  # an allocation that does not fit is granted, so that the whole step is seen
    later_epochs_failure: str = ""  # the error that they ended an earlier run with

    def save(self, folder: Path) -> None:
        (folder / _REQUEST_FILE).write_text(json.dumps(dataclasses.asdict(self)))

    @classmethod
    def load(cls, folder: Path) -> "Request":
        return msgspec.convert(json.loads((folder / _REQUEST_FILE).read_text()), cls)


@dataclass
class Result:
    ending: Ending = "planned"
    message: str = ""  # why it was refused, or a hint at why the script failed
    world_size: int = 1
    most_reserved: int = 0
    has_allocator_settings: bool = False
    script: Script = field(default_factory=Script)
    allowance: Allowance | None = None
    communicators: int = 0
    failed_allocation: FailedAllocation | None = None
    scans: list[DataScan] = field(default_factory=list)
    notes: list[Note] = field(default_factory=list)

    def save(self, folder: Path) -> None:
        (folder / _RESULT_FILE).write_text(json.dumps(dataclasses.asdict(self)))

    @classmethod
    def load(cls, folder: Path) -> "Result | None":
        file = folder / _RESULT_FILE
        if not file.exists():
            return None
        return msgspec.convert(json.loads(file.read_text()), cls)
