"""FullyShardedDataParallel: each unit's parameters lie in one flat tensor, of which a rank keeps a slice."""

from collections.abc import Iterator

from typing_extensions import override

from lightning_memviz.capture import torch_private
from lightning_memviz.capture.census import Census, Part
from lightning_memviz.capture.strategies.base import Shard, Strategy
from lightning_memviz.events import Kind
from lightning_memviz.records import COMMUNICATION


class FSDP1(Strategy):
    needs_labels = True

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
    def shards(self) -> Iterator[Shard]:
        for name, unit in self._units():
            parts = [
                Part(self.layers.name_of.get(id(part.module), name), part.name, part.local_numel, part.full_numel)
                for part in unit.parts
            ]
            yield Shard(unit.parameter, unit.shard, unit.gradients, parts, name, flat=True)
            for original, part in zip(unit.originals, parts, strict=False):  # none without use_orig_params
                yield Shard(original, None, [], [part], name, flat=False)

    @override
    def units(self) -> list[str]:
        return [name for name, _ in self._units()]

    @override
    def read_label(self, label: str) -> tuple[Kind, str | None] | None:
        return (Kind.SHARDING, None) if label.startswith(torch_private.FSDP1_LABELS) else None

    def _units(self) -> Iterator[tuple[str, torch_private.FlatUnit]]:
        for name, module in self.layers.modules:
            if id(module) in self.layers.wrappers and (unit := torch_private.fsdp1_unit(module)):
                yield name, unit
