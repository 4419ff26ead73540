"""A code map is what is known of one compiled graph, when it runs for one part of the model."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from lightning_memviz.model.origins import NOWHERE, Layout, Line, Place


class CodeLine(NamedTuple):
    """A code line tells what one line of generated code stands for."""

    layer: str | None = None  # None for the layer that called the graph
    place: Place = NOWHERE
    # Where it allocates a block, or gives one a new use:
    allocation: int = 0  # the line that allocates it
    size: int | None = None


class Value(NamedTuple):
    """A value is an argument of a graph, or the result of one of its nodes."""

    layer: str | None = None
    op: str = ""
    line: Line | None = None
    is_weight: bool = False  # it is computed from parameters alone
    layout: Layout | None = None


@dataclass
class CodeMap:
    lines: dict[int, CodeLine] = field(default_factory=dict)  # by the line's number
    results: list[Value] = field(default_factory=list)  # what the code returns, where its lines cannot tell
    has_users_lines: bool = False  # False for a graph of torch's own modules
    # For the map of its backward:
    weights: Sequence[Sequence[str]] = ()  # the layers of each argument
    symbols: dict[str, int] = field(default_factory=dict)  # the dynamic sizes
    is_forward: bool = False
    saved: dict[str, Value] = field(default_factory=dict)  # by name
    roots: dict[str, str] = field(default_factory=dict)  # the layer in each variable that names of modules start from
