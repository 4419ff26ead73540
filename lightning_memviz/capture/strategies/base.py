"""The interface of a strategy."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor, nn

from lightning_memviz.capture.calls import CallTracer
from lightning_memviz.capture.census import Census, Part
from lightning_memviz.capture.layers import Layers
from lightning_memviz.events import Buckets
from lightning_memviz.records import Setup


class Shard(NamedTuple):
    """A parameter that a strategy manages, as this rank holds it."""

    parameter: Tensor  # the object that an optimizer knows
    data: Tensor | None  # None where it is a view of another shard
    gradients: list[Tensor]
    parts: list[Part]
    unit: str
    flat: bool  # whether `parts` divide a flat tensor; if not, there is one


class Strategy(ABC):
    keeps_buffers = False  # past the end of their collective

    def __init__(self, layers: Layers) -> None:
        self.layers = layers

    @property
    @abstractmethod
    def applies(self) -> bool: ...

    def claim_communication(self, census: Census) -> None:  # noqa: B027
        """Name what the strategy holds for its own ends. This comes before all other names."""

    def buffers_of(self, module: nn.Module) -> Iterator[Tensor]:
        """The collectives' buffers that are kept for this module just now."""
        return iter(())

    def shards(self) -> Iterator[Shard]:
        return iter(())

    def units(self) -> list[str]:
        """The layers whose parameters are gathered together."""
        return []

    def buckets(self) -> Buckets | None:
        return None

    def watch_calls(self, calls: CallTracer) -> None:  # noqa: B027
        """Mark the functions whose allocations are communication."""

    def describe(self, setup: Setup) -> None:  # noqa: B027
        """Add what the findings need to know."""
