"""Defines the interface of a strategy. An instance serves one batch, and every method but ``applies`` is optional."""

from collections.abc import Iterator
from typing import ClassVar, NamedTuple

from torch import Tensor

from lightning_memviz.capture.calls import CallTracer
from lightning_memviz.capture.layers import Layers
from lightning_memviz.capture.scan.result import Part, ScanResult
from lightning_memviz.capture.strategies import gloo
from lightning_memviz.model.capture import Setup
from lightning_memviz.replay.draft import Draft


class Shard(NamedTuple):
    """A shard is a parameter that a strategy manages, as this rank holds it."""

    parameter: Tensor  # the object that an optimizer knows
    data: Tensor | None  # None where it is a view of another shard
    gradients: list[Tensor]
    parts: list[Part]
    unit: str
    flat: bool  # whether `parts` divide a flat tensor. If not, there is one part.


class Strategy:
    lightning_name: ClassVar[str]  # the class of Lightning's that distributes a model in this way

    title: str  # as users call it

    def __init__(self, layers: Layers) -> None:
        self.layers = layers

    @property
    def applies(self) -> bool:
        raise NotImplementedError

    def describe(self, setup: Setup) -> None:
        """Adds what the findings need to know."""

    # ---- In a tensor scan

    def claim_communication(self, result: ScanResult) -> None:
        """Names what the strategy holds for its own use. This comes before all other names."""

    def claim_parameters(self, result: ScanResult) -> None:
        """Names the parameters that no ``Shard`` can describe."""

    def claim_gradients(self, result: ScanResult) -> None:
        """Names the gradients that no ``Shard`` can describe."""

    def shards(self) -> Iterator[Shard]:
        return iter(())

    # ---- In a traced batch

    def before_batch(self, calls: CallTracer) -> None:
        """Notes what the replay will need, and follows the functions whose allocations are communication."""

    def repair(self, draft: Draft) -> None:
        """Adds or ends the blocks that the events do not show. An override must end with a call of this."""
        gloo.end_lost_buffers(draft)

    def classify(self, draft: Draft) -> None:
        """Corrects the layers and categories that the blocks got from their lifetimes."""
