"""FullyShardedDataParallel: each unit's parameters lie in one flat tensor, of which a rank keeps a slice."""

from collections.abc import Iterator

from typing_extensions import override

from lightning_memviz.capture import torch_private
from lightning_memviz.capture.calls import CallTracer
from lightning_memviz.capture.census import Part
from lightning_memviz.capture.strategies.base import Shard
from lightning_memviz.capture.strategies.fsdp import FSDP
from lightning_memviz.events import Kind


class FSDP1(FSDP[torch_private.FlatUnit]):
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
    def watch_calls(self, calls: CallTracer) -> None:
        name_of, served = self.layers.name_of, torch_private.fsdp1_served_module
        calls.watch_as_span(torch_private.FSDP1_SHARDING, Kind.SHARDING, lambda call: name_of.get(id(served(call))))

    @override
    def _units(self) -> Iterator[tuple[str, torch_private.FlatUnit]]:
        for name, module in self.layers.modules:
            if id(module) in self.layers.wrappers and (unit := torch_private.fsdp1_unit(module)):
                yield name, unit
