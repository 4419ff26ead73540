"""What a planned run records of its training, so that `--fix` can compare it before and after a change."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

Shape = tuple[int, ...]


class Operand(NamedTuple):
    shape: Shape
    dtype: str
    source: int | None  # the position of the operation that made it, within the same batch
    value: float | None  # of a single number that is known
    is_on_the_device: bool = True


class Operation(NamedTuple):
    name: str
    operands: tuple[Operand, ...]
    results: tuple[Shape, ...]
    options: tuple[tuple[str, object], ...]  # its other arguments
    line: str
    only_moves: bool = False  # it copies or joins, or it is a strategy's own
    is_float: bool = True
    divisor: float | None = None  # if it adds up its input, what it divides the sum by
    is_in_the_graph: bool = False  # of autograd
    writes_to_a_buffer: bool = False  # of the model's


@dataclass
class RecordedBatch:
    """It has all that ran on the device since the last backward."""

    operations: list[Operation] = field(default_factory=list)
    losses: list[int] = field(default_factory=list)  # the positions of those that backward starts from
    draws_random_numbers: bool = False
    changed_buffer: str = ""  # the line that has written to one of the model's, or the name of one that was replaced


class OutsideReader(NamedTuple):
    """A reader is a function that works on gradients or weights outside the model and torch's optimizers."""

    function: str
    reads: Literal["gradients", "weights"]
    when: Literal["between the batches of an update", "before the update", "after the update"]
    is_scaled: bool  # the gradients still have a GradScaler's factor


class WeightGroup(NamedTuple):
    weights: tuple[str, ...]
    options: dict[str, object]


@dataclass
class Update:
    optimizer: str
    groups: list[WeightGroup]
    shapes: list[Shape]  # of its weights; empty if it works on each element alone
    with_gradients: int  # of its weights
    carries_gradients: bool  # they were not cleared since its last update
    hooks: int  # on its weights' gradients
    schedules: list[dict[str, object]]
    batches: list[RecordedBatch]
    readers: dict[OutsideReader, str]  # each with its line
    loses_gradients: bool = False  # they were cleared between its batches


@dataclass
class Data:
    batch_size: int = 0  # 0 if no DataLoader tells
    batches: int | None = None  # in an epoch, on one rank
    samples: int | None = None
    first_samples: list[int] = field(default_factory=list)  # a checksum of each
    shapes_vary: bool = False
    has_a_mask: bool = False


@dataclass
class Training:
    updates: list[Update] = field(default_factory=list)
    data: Data = field(default_factory=Data)
    accumulation: int = 1
    world_size: int = 1
    loss_correction: float = 1.0  # where a plan accumulates fewer batches than the job, and divides by that number
    partial_reads: list[str] = field(default_factory=list)  # lines that use a sum over one rank's gradients or weights
    repeated_writes: list[Operation] = field(default_factory=list)  # to the model's state, in a recomputation
