"""What `plan` and the command's processes tell each other, through files in a scratch folder."""

import contextlib
import dataclasses
import json
import os
import signal
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import msgspec

from lightning_memviz.model.failure import FailedAllocation
from lightning_memviz.model.notes import Note
from lightning_memviz.model.plan import Allowance, DataScan, HostMemory, PlannedJob
from lightning_memviz.plan.machine import Machine

SERVER_MODULE = "lightning_memviz.plan.worker"
RUN_FOLDER = "run"  # within the scratch folder. It is emptied for each run, and holds these files:
OUTPUT_FILE, STACK_FILE, HEARTBEAT_FILE = "output", "stack", "heartbeat"
ALLOCATIONS_FILE, REPLAYS_FILE, UNREACHABLE_FILE = "allocations", "replays.json", "unreachable"
_REQUEST_FILE, _RESULT_FILE, _FINAL_RESULT_FILE = "request.json", "result.json", "final.json"
_NOTES_FILE = "notes"
GPUS_A_NODE = 8  # where `--fix` adds GPUs
PROGRESS_FILE = "progress"  # each line is shown to the user
Ending = Literal["planned", "out of memory", "script failed", "later epoch failed", "refused"]


def scratch_folder() -> Path:
    """Returns it in a process of the command. The overlay's settings name it first, after the journal."""
    return Path(os.environ["MEMVIZ_OVERLAY"].split("\n")[1])


def note_on_the_way(note: Note) -> None:
    """Any process of the command can make such a note. It holds for the later runs too."""
    with (scratch_folder() / _NOTES_FILE).open("a") as file:
        print(json.dumps(dataclasses.asdict(note)), file=file)


def noted_on_the_way(scratch: Path) -> list[Note]:
    if not (scratch / _NOTES_FILE).exists():
        return []
    lines = dict.fromkeys((scratch / _NOTES_FILE).read_text().splitlines())
    return [msgspec.convert(json.loads(line), Note) for line in lines]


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
    command: list[str]
    gpus: int | None  # None leaves the number to the command
    machine: Machine
    scan_seconds: float
    changes: Changes = field(default_factory=Changes)
    has_high_allowance: bool = False
    stretches: bool = False  # an allocation that does not fit is granted, so that the whole step is seen
    keeps_allocations: bool = False  # the device has no limit, and all allocations are kept for a replay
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
    uses_all_to_all: bool = False
    largest_workspace: int = 0  # of cuDNN's
    job: PlannedJob | None = None
    host: HostMemory | None = None
    capture_file: str = ""
    shared_modules: list[str] = field(default_factory=list)  # later runs can share their import
    failed_allocation: FailedAllocation | None = None
    scans: list[DataScan] = field(default_factory=list)
    notes: list[Note] = field(default_factory=list)

    def save(self, folder: Path, *, is_final: bool) -> None:
        """The first final result ends the command. Any other counts only if no later process has one."""
        draft = folder / f"result-{os.getpid()}"
        draft.write_text(json.dumps(dataclasses.asdict(self)))
        if not is_final:
            draft.replace(folder / _RESULT_FILE)
            return
        with contextlib.suppress(FileExistsError):
            os.link(draft, folder / _FINAL_RESULT_FILE)

    @staticmethod
    def is_final_in(folder: Path) -> bool:
        return (folder / _FINAL_RESULT_FILE).exists()

    @classmethod
    def load(cls, folder: Path) -> "Result | None":
        for file in (folder / _FINAL_RESULT_FILE, folder / _RESULT_FILE):
            if file.exists():
                return msgspec.convert(json.loads(file.read_text()), cls)
        return None
