"""These classes record the code that makes tensors. The replay turns them into each block's description."""

from dataclasses import dataclass, field
from typing import NamedTuple


class Layout(NamedTuple):
    shape: tuple[int, ...]
    dtype: str
    size: int  # in bytes


Line = tuple[str, int]  # a file and a line's number


class Operator(NamedTuple):
    """This operator, such as an autograd node, is known to be running. It may allocate any of these tensors."""

    name: str
    layouts: list[Layout]


# The innermost line of the user's code, and the operator. It is a plain tuple, because one is made for each line.
Place = tuple[Line | None, Operator | None]
NOWHERE: Place = (None, None)


@dataclass
class Places:
    """The places say where one thread was. Each place lasts from its time to the next."""

    times: list[int] = field(default_factory=list)
    places: list[Place] = field(default_factory=list)
    numbers: list[int] = field(default_factory=list)  # that the thread's next autograd node would have got


@dataclass(slots=True)
class ForwardCall:
    """A forward call is an operator of forward, as its autograd node tells of it afterwards."""

    name: str
    time: int  # any time at which its layer was running
    line: Line | None
    results: list[Layout]
    address: int = 0  # of its result, if it saved that for backward
    is_a_node: bool = False  # False for a layer that ran with gradients off
    is_useful: bool = False  # its backward is on the way to a weight that is trained


@dataclass(slots=True)
class SeenTensor:
    """A seen tensor was alive at that time, and an operator kept it."""

    time: int
    address: int
    layout: Layout
    call: ForwardCall | None
    is_argument: bool  # of that operator, which then has not made it


class Origin(NamedTuple):
    """An origin is what is known of a block. The rest is empty or None."""

    op: str = ""
    layout: Layout | None = None
    line: Line | None = None
    needed: str = ""  # NEEDED or NOT_NEEDED
    holder: str = ""


@dataclass(slots=True)
class CompiledResult:
    """This is a result of a compiled graph that ran from ``start`` to ``end``.

    Its block may have held other tensors first.
    """

    start: int
    end: int
    address: int
    layer: str | None
    origin: Origin


@dataclass(slots=True)
class Reuse:
    """Generated code allocated a block right after ``start``, and from ``end`` on it holds another tensor in it."""

    start: int
    end: int
    size: int
    layer: str | None
    origin: Origin


@dataclass
class Origins:
    threads: list[Places] = field(default_factory=list)
    calls: list[ForwardCall] = field(default_factory=list)
    seen: list[SeenTensor] = field(default_factory=list)
    compiled_results: list[CompiledResult] = field(default_factory=list)
    reuses: list[Reuse] = field(default_factory=list)
    update_lines: set[Line | None] = field(default_factory=set)  # that called an optimizer's step
    has_packed_tensors: bool = False  # by hooks, as checkpointing has them. What those keep cannot be seen.
    useful_nodes: list[int] | None = None  # the numbers of those that lead to a trained weight; None if not known
