"""What both FSDPs have: units, whose parameters are gathered together."""

from abc import abstractmethod
from collections.abc import Iterator
from typing import Generic, TypeVar

from typing_extensions import override

from lightning_memviz.capture.census import Census
from lightning_memviz.capture.strategies.base import Strategy
from lightning_memviz.capture.torch_private import FlatUnit, ShardedUnit
from lightning_memviz.records import COMMUNICATION

_Unit = TypeVar("_Unit", FlatUnit, ShardedUnit)


class FSDP(Strategy, Generic[_Unit]):
    @property
    @override
    def applies(self) -> bool:
        return any(self._units())

    @override
    def claim_communication(self, census: Census) -> None:
        for name, unit in self._units():
            for tensor in unit.gathered:
                census.claim(tensor, name, COMMUNICATION, "", whole=True)

    @override
    def units(self) -> list[str]:
        return list(dict.fromkeys(name for name, _ in self._units()))

    @abstractmethod
    def _units(self) -> Iterator[tuple[str, _Unit]]:
        """Each with its layer, read anew as its tensors come and go."""
