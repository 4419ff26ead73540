"""FullyShardedDataParallel puts each unit's parameters in one flat tensor, of which a rank keeps a slice."""

from collections.abc import Iterator
from types import FrameType

from typing_extensions import override

from lightning_memviz.capture.calls import CallTracer
from lightning_memviz.capture.scan.result import Part
from lightning_memviz.capture.strategies.base import Shard
from lightning_memviz.capture.strategies.fsdp import FSDP
from lightning_memviz.capture.torch_private.fsdp import FSDP1_SHARDING, FlatUnit, fsdp1_served_module, fsdp1_unit
from lightning_memviz.model.events import Sharding


class FSDP1(FSDP[FlatUnit]):
    lightning_name = "FSDPStrategy"
    title = "FSDP1"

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
    def before_batch(self, calls: CallTracer) -> None:
        def span_for(call: FrameType, time: int) -> Sharding:
            return Sharding(time, time, self.layers.name_of.get(id(fsdp1_served_module(call))))

        calls.follow_as_span(FSDP1_SHARDING, span_for)

    @override
    def _units(self) -> Iterator[tuple[str, FlatUnit]]:
        for name, module in self.layers.modules:
            if id(module) not in self.layers.wrappers:
                continue
            if unit := fsdp1_unit(module):
                yield name, unit
